//! The JSON Schema of `slipway.yaml`. It is derived from [`Settings`] and its doc comments. This
//! module adds the schema of each value type.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, schema_for};
use serde_json::{Value, json};

use super::allowance::{Allowance, Allowed, SecretHost};
use super::kubernetes::{Kubernetes, Loadable, Section};
use super::mount::Mount;
use super::settings::{DaemonSettings, Settings};
use super::table::{Several, Table};
use super::values::{
    ClockSlowdown, Cpus, DiskSize, FilePath, Host, IdleSleep, ImageName, Kernel, Line, Memory,
    Name, NameServer, Names, Registry, RegistryName, Sha256, Switch, Url, Variable, Version,
};
use crate::model::backend::Slowdown;

/// The JSON Schema of `slipway.yaml`.
pub fn schema() -> Value {
    let mut schema = schema_for!(Settings).to_value();
    schema["title"] = "slipway.yaml".into();
    // An empty file is valid.
    schema["type"] = json!(["object", "null"]);
    schema
}

macro_rules! written_as {
    ($($($name:ty),+ => $schema:tt;)*) => {$($(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )+)*};
}

written_as! {
    Allowance, Allowed, SecretHost, FilePath, Host, ImageName, Kernel, Loadable, Mount, NameServer, RegistryName, Sha256 => { "type": "string" };
    Name => { "type": "string", "pattern": "^[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?$" };
    Cpus => { "type": "integer", "minimum": 1, "maximum": 64 };
    Memory, DiskSize => {
        "type": ["number", "string"],
        "pattern": r"^\s*[0-9.]+\s*([KkMmGgTt][Ii]?)?[Bb]?\s*$",
        "exclusiveMinimum": 0,
    };
    ClockSlowdown => { "oneOf": [{ "const": "auto" }, { "type": "integer", "minimum": 1, "maximum": Slowdown::MAX }] };
    Switch => { "type": "boolean" };
    IdleSleep => { "oneOf": [{ "const": false }, { "type": ["number", "string"] }] };
    Names, Registry => { "type": ["boolean", "integer"], "minimum": 1, "maximum": u16::MAX };
    Url => { "type": "string", "pattern": "^[Hh][Tt][Tt][Pp][Ss]?://" };
    Version => { "type": ["string", "number"] };
    Variable => { "type": "string", "pattern": "^[A-Za-z_][A-Za-z0-9_]*$" };
    Line => { "type": ["string", "number", "boolean"] };
    DaemonSettings => { "type": "object", "properties": { "hosts": false, "data-root": false } };
}

impl<K: JsonSchema, V: JsonSchema> JsonSchema for Table<K, V> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}By{}", V::schema_name(), K::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "propertyNames": generator.subschema_for::<K>(),
            "additionalProperties": generator.subschema_for::<V>(),
        })
    }
}

impl<T: JsonSchema> JsonSchema for Several<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Several{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({ "anyOf": [item, { "type": "array", "items": item }] })
    }
}

impl JsonSchema for Section {
    fn schema_name() -> Cow<'static, str> {
        "cluster".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = Kubernetes::json_schema(generator);
        schema.insert("type".into(), json!(["object", "boolean", "null"]));
        schema
    }
}
