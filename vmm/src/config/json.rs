//! Reads Firecracker's JSON, and names what it has and we lack.

use serde::de::DeserializeOwned;
use serde_json::Value;

const DIFFS: &str = "diff snapshots, nor the tracking of dirty pages for them";
/// A field, the JSON of the one value that asks for nothing, and the feature that any other needs.
const LACKING: [(&str, &str, &str); 16] = [
    ("allow_mmds_requests", "false", "MMDS"),
    (
        "backend_type",
        r#""File""#,
        "Uffd memory backend, or any other but File",
    ),
    ("cpu-config", "{}", "CPU templates"),
    ("cpu_template", r#""None""#, "CPU templates"),
    ("enable_diff_snapshots", "false", DIFFS),
    (
        "free_page_hinting",
        "false",
        "free page hinting, only free page reporting",
    ),
    ("gdb_socket_path", "null", "GDB server"),
    ("huge_pages", r#""None""#, "huge pages"),
    ("memory-hotplug", "null", "memory hotplug"),
    ("mmds-config", "null", "MMDS"),
    ("mtu", "null", "setting for the MTU"),
    ("pmem", "[]", "pmem devices"),
    ("serial", "null", "settings for the serial port"),
    (
        "snapshot_type",
        r#""Full""#,
        "diff snapshots, only Full ones",
    ),
    ("socket", "null", "vhost-user drives"),
    ("track_dirty_pages", "false", DIFFS),
];

pub(crate) fn lacking_route(segments: &[&str]) -> Option<&'static str> {
    let field = match segments {
        ["mmds", ..] => "mmds-config",
        ["hotplug", ..] => "memory-hotplug",
        ["balloon", "hinting", ..] => "free_page_hinting",
        [first @ ("cpu-config" | "pmem" | "serial"), ..] => first,
        _ => return None,
    };
    LACKING.iter().find(|row| row.0 == field).map(|row| row.2)
}

/// Reads a JSON object, in which a null is as good as no field. An error names the field.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    // A `Value` would keep the last of two in silence.
    let direct = control::parse_body::<T>(body).err();
    if let Some(error) = direct.filter(|error| error.contains("duplicate field")) {
        return Err(error);
    }
    let mut value = control::parse_body(body)?;
    prune(&mut value)?;
    let typed = control::parse_body(value.to_string().as_bytes());
    // The place is in our rewriting, so it would mislead.
    typed.map_err(|error| {
        error
            .rsplit_once(" at line ")
            .map_or(&*error, |(start, _)| start)
            .into()
    })
}

fn prune(value: &mut Value) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(prune),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            for (field, harmless, feature) in LACKING {
                if fields
                    .remove(field)
                    .is_some_and(|value| value.to_string().as_str() != harmless)
                {
                    return Err(format!("{field}: cryptvmm has no {feature}"));
                }
            }
            fields.values_mut().try_for_each(prune)
        }
        _ => Ok(()),
    }
}
