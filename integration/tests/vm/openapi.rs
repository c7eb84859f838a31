//! docs/openapi.yaml against the server: routes, fields, examples, replies and when each is accepted.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use integration::{Guest, exchange, in_lab, sh, tiny};
use serde_json::{Value, json};

use crate::firecracker::START;
use crate::snapshots::make_identity;

static SPEC: LazyLock<Value> =
    LazyLock::new(|| serde_norway::from_str(include_str!("../../../docs/openapi.yaml")).unwrap());

fn resolved(schema: &'static Value) -> &'static Value {
    match (schema["$ref"].as_str(), schema.get("allOf")) {
        (Some(pointer), _) => resolved(SPEC.pointer(&pointer[1..]).expect(pointer)),
        (_, Some(all)) => resolved(&all[0]),
        _ => schema,
    }
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    (schema["required"].as_array().into_iter().flatten()).filter_map(Value::as_str)
}

/// Every field of `value` must be in the schema.
fn validate(value: &Value, schema: &'static Value, place: &str) {
    if value.is_null() {
        return assert_eq!(schema["nullable"], true, "{place}");
    }
    let schema = resolved(schema);
    let kind = match value {
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_u64() => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
        _ => "number",
    };
    assert_eq!(schema["type"], kind, "{place}");
    assert!(
        schema["enum"]
            .as_array()
            .is_none_or(|all| all.contains(value)),
        "{place}"
    );
    if schema["additionalProperties"] == true {
        return;
    }
    required(schema).for_each(|name| assert!(value.get(name).is_some(), "{place}.{name}"));
    for (name, field) in fields(value) {
        validate(
            field,
            &schema["properties"][name],
            &format!("{place}.{name}"),
        );
    }
    (value.as_array().into_iter().flatten())
        .for_each(|item| validate(item, &schema["items"], place));
}

struct Operation {
    route: String,
    spec: &'static Value,
}

/// Each method on each path, whether the file has it or not.
fn operations() -> Vec<Operation> {
    let mut all = Vec::new();
    for (path, item) in fields(&SPEC["paths"]) {
        let id = item["parameters"][0]["example"].as_str().unwrap_or("");
        let path = path.split('{').next().unwrap();
        all.extend(
            ["put", "patch", "get", "post", "delete"].map(|method| Operation {
                route: format!("{} {path}{id}", method.to_uppercase()),
                spec: &item[method],
            }),
        );
    }
    // It names an interface.
    all.sort_by_key(|it| it.route.ends_with("/mmds/config"));
    all
}

impl Operation {
    fn body(&self) -> &'static Value {
        &self.spec["requestBody"]["content"]["application/json"]
    }

    /// Sends the example, checks the reply against the file, and returns whether it was a success.
    fn send(&self, vm: &Guest) -> bool {
        let example = self.body().get("example").map(Value::to_string);
        let (status, head, reply) =
            exchange(&vm.socket(), &self.route, &example.unwrap_or_default()).unwrap();
        println!("{} {status} {reply}", self.route);
        let response = resolved(self.spec["responses"].get(status.to_string()).unwrap());
        match fields(&response["content"]).next() {
            None => assert_eq!(reply, ""),
            Some((kind, content)) => {
                assert!(head.contains(&format!("content-type: {kind}")), "{head}");
                let value = serde_json::from_str(&reply).unwrap_or(reply.into());
                validate(&value, &content["schema"], &self.route);
            }
        }
        status < 300
    }

    /// The server names the fields that it knows when it gets one that it does not.
    fn check_fields(&self, vm: &Guest, schema: &'static Value, nest: &dyn Fn(Value) -> Value) {
        let schema = resolved(schema);
        if let Some(items) = schema.get("items") {
            return self.check_fields(vm, items, &|value| nest(json!([value])));
        } else if schema["type"] != "object" || schema["additionalProperties"] == true {
            return;
        }
        let reply = vm.expect(400, &self.route, &nest(json!({"unknown": 1})).to_string());
        let known: BTreeSet<_> = reply.split('`').skip(3).step_by(2).collect();
        let mut described = BTreeSet::new();
        for (name, field) in fields(&schema["properties"]) {
            if field["x-lacking"] == true {
                vm.refuses(&self.route, nest(json!({name: "some"})), "cryptvmm has no");
                vm.refuses(
                    &self.route,
                    nest(json!({name: field["enum"][0], "unknown": 1})),
                    "`unknown`",
                );
                continue;
            }
            described.insert(name.as_str());
            self.check_fields(vm, field, &|value| nest(json!({name: value})));
        }
        assert_eq!(known, described, "{}", self.route);
    }

    fn check(&self, vm: &Guest) {
        if let Some(example) = self.body().get("example") {
            let schema = &self.body()["schema"];
            validate(example, schema, &self.route);
            self.check_fields(vm, schema, &|value| value);
            for name in required(resolved(schema)) {
                let mut body = example.clone();
                body.as_object_mut().unwrap().remove(name);
                vm.refuses(&self.route, body, &format!("missing field `{name}`"));
            }
        }
        assert!(self.send(vm), "{}", self.route);
    }
}

#[test]
#[ignore = "test-lab"]
fn the_server_is_as_the_openapi_file_says() {
    in_lab(|| {
        std::env::set_current_dir("/run").unwrap();
        std::fs::write("vmlinux", tiny::kernel()).unwrap();
        sh("truncate -s 1M root.ext4");
        let (all, recipient) = (operations(), make_identity());
        let when = |phases: &'static [&str]| {
            (all.iter()).filter(move |it| phases.iter().any(|&phase| it.spec["x-when"] == phase))
        };
        let (absent, present): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.spec.is_null());
        let phases = &[
            "fresh",
            "before boot",
            "after boot",
            "paused",
            "locked",
            "unlocked",
            "always",
        ];
        assert!(present.len() >= 33 && when(phases).count() == present.len());

        let vm = Guest::firecracker(&["--lock-to", &recipient])
            .start()
            .serving();
        when(&["after boot", "paused", "locked"]).for_each(|it| assert!(!it.send(&vm)));
        when(&["before boot", "unlocked", "always"]).for_each(|it| it.check(&vm));
        vm.ask("PUT /actions", START);
        absent
            .iter()
            .for_each(|it| vm.refuses(&it.route, "{}", "there is no"));
        when(&["fresh", "before boot", "paused", "locked"]).for_each(|it| assert!(!it.send(&vm)));
        when(&["after boot", "unlocked", "always"]).for_each(|it| it.check(&vm));
        when(&["paused"]).for_each(|it| it.check(&vm));
        vm.api().lock().unwrap();
        when(&["unlocked"]).for_each(|it| assert!(!it.send(&vm)));
        when(&["locked", "always"]).for_each(|it| it.check(&vm));

        let clone = Guest::firecracker(&["--identity=identity"])
            .start()
            .serving();
        when(&["fresh"]).for_each(|it| it.check(&clone));
        when(&["unlocked", "always"]).for_each(|it| it.check(&clone));
        let mut config = vm.get("/vm/config");
        config["network-interfaces"][0]["host_dev_name"] = "tap1".into();
        config["vsock"]["uds_path"] = "clone.vsock".into();
        (config["logger"], config["metrics"]) = Default::default();
        assert_eq!(
            (clone.get("/vm/config"), clone.status().pages),
            (config, 2048)
        );
    });
}
