//! Reads Firecracker's JSON, and names what it has and we lack.

use std::collections::BTreeSet;
use std::fmt;

use control::{BodyError, read_body};
use serde::Deserialize;
use serde::de::{self, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// A field, the JSON of the one value that asks for nothing, and the feature that any other needs.
const LACKING: [(&str, &str, &str); 14] = [
    (
        "allow_mmds_requests",
        "false",
        "such field: /mmds/config names the interfaces",
    ),
    (
        "backend_type",
        r#""File""#,
        "Uffd memory backend, or any other but File",
    ),
    ("cpu-config", "{}", "CPU templates"),
    ("cpu_template", r#""None""#, "CPU templates"),
    (
        "free_page_hinting",
        "false",
        "free page hinting, only free page reporting",
    ),
    ("gdb_socket_path", "null", "GDB server"),
    ("huge_pages", r#""None""#, "huge pages"),
    (
        "imds_compat",
        "false",
        "MMDS that ignores the Accept header",
    ),
    ("memory-hotplug", "null", "memory hotplug"),
    ("mtu", "null", "setting for the MTU"),
    ("pmem", "[]", "pmem devices"),
    ("serial", "null", "settings for the serial port"),
    (
        "snapshot_type",
        r#""Full""#,
        "diff snapshots, only Full ones",
    ),
    ("socket", "null", "vhost-user drives"),
];

/// Why a body or a configuration file is refused.
#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    /// It is no JSON, or a field is wrong.
    #[error(transparent)]
    Body(#[from] BodyError),
    /// A field asks for a feature of Firecracker's that we lack.
    #[error("{0}: cryptvmm has no {1}")]
    Lacking(&'static str, &'static str),
    /// To ignore the section would most likely lose what the file means.
    #[error("there is no section {0:?}. Did you mean {1:?}?")]
    Misspelt(String, &'static str),
}

pub(crate) fn lacking_route(segments: &[&str]) -> Option<&'static str> {
    let field = match segments {
        ["hotplug", ..] => "memory-hotplug",
        ["balloon", "hinting", ..] => "free_page_hinting",
        [first @ ("cpu-config" | "pmem" | "serial"), ..] => first,
        _ => return None,
    };
    LACKING.iter().find(|row| row.0 == field).map(|row| row.2)
}

/// Reads a JSON object, in which a null is as good as no field.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, JsonError> {
    typed(untyped(body)?)
}

/// The same for a file, which as in Firecracker may have other keys than its `sections`.
pub(crate) fn parse_file<T: DeserializeOwned>(
    file: &[u8],
    sections: &[&'static str],
) -> Result<T, JsonError> {
    let mut value = untyped(file)?;
    let is_known = |key: &str| sections.contains(&key) || LACKING.iter().any(|row| row.0 == key);
    let keys = value.as_object().into_iter().flat_map(|all| all.keys());
    let foreign: Vec<_> = keys.filter(|key| !is_known(key)).cloned().collect();
    for key in foreign {
        if value[&key].take().is_null() {
            continue;
        } else if let Some(ours) = sections.iter().find(|ours| is_like(&key, ours)) {
            return Err(JsonError::Misspelt(key, ours));
        }
        tracing::warn!("the configuration file's {key:?} is unknown, and is ignored");
    }
    typed(value)
}

fn is_like(key: &str, section: &str) -> bool {
    let key = key.to_lowercase();
    strsim::osa_distance(&key, section) <= 2 || section.split('-').next() == Some(&key)
}

fn untyped(body: &[u8]) -> Result<Value, BodyError> {
    // A `Value` would keep the last of two in silence.
    read_body::<NoDuplicates>(body)?;
    read_body(body)
}

fn typed<T: DeserializeOwned>(mut value: Value) -> Result<T, JsonError> {
    prune(&mut value)?;
    let mut result = read_body(value.to_string().as_bytes());
    if let Err(BodyError::Invalid(message)) = &mut result {
        // The place is in our rewriting, so it would mislead.
        message.truncate(message.rfind(" at line ").unwrap_or(message.len()));
    }
    Ok(result?)
}

fn prune(value: &mut Value) -> Result<(), JsonError> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(prune),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            for (field, harmless, feature) in LACKING {
                if fields
                    .remove(field)
                    .is_some_and(|value| value.to_string().as_str() != harmless)
                {
                    return Err(JsonError::Lacking(field, feature));
                }
            }
            fields.values_mut().try_for_each(prune)
        }
        _ => Ok(()),
    }
}

/// Any JSON in which no object has a key twice.
struct NoDuplicates;

impl<'de> Deserialize<'de> for NoDuplicates {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self)
    }
}

impl<'de> Visitor<'de> for NoDuplicates {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
        let mut seen = BTreeSet::new();
        while let Some((key, Self)) = fields.next_entry::<String, Self>()? {
            if let Some(key) = seen.replace(key) {
                return Err(de::Error::custom(format!("duplicate field `{key}`")));
            }
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }
}
