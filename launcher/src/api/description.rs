//! The OpenAPI document.

use axum::http::Method;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Value, json};

use crate::config::values::Name;
use crate::model::error::ErrorReport;
use crate::model::json::elements;

/// The response to a failed request.
#[derive(Serialize, JsonSchema)]
pub struct Failed {
    pub error: ErrorReport,
}

pub struct Description {
    paths: Value,
    responses: SchemaGenerator,
}

impl Default for Description {
    fn default() -> Self {
        let mut settings = SchemaSettings::draft2020_12().for_serialize();
        settings.definitions_path = "/components/schemas".into();
        Self { paths: json!({}), responses: settings.into_generator() }
    }
}

/// Each field of `I` is in the path if that names it, and otherwise in the query.
fn parameters<I: JsonSchema>(path: &str) -> Vec<Value> {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut generator = settings.into_generator();
    let name = generator.subschema_for::<Name>().to_value();
    let input = generator.into_root_schema_for::<I>().to_value();
    let parameter = |name: &str, schema: &Value| {
        let is_in_path = path.contains(&format!("{{{name}}}"));
        let is_required = is_in_path || elements(&input["required"]).contains(&name.into());
        json!({ "name": name, "in": if is_in_path { "path" } else { "query" }, "required": is_required, "schema": schema })
    };
    let profile = path.contains("{profile}").then(|| parameter("profile", &name));
    let fields = input["properties"].as_object().into_iter().flatten();
    profile.into_iter().chain(fields.map(|(name, schema)| parameter(name, schema))).collect()
}

impl Description {
    pub fn add<I: JsonSchema, O: JsonSchema>(
        &mut self,
        method: &Method,
        [path, name, summary]: [&str; 3],
        media_type: &str,
    ) {
        let content = json!({ media_type: { "schema": self.responses.subschema_for::<O>() } });
        self.paths[path][method.as_str().to_lowercase()] = json!({
            "operationId": name,
            "summary": summary,
            "parameters": parameters::<I>(path),
            "responses": {
                "200": { "description": "The operation succeeded.", "content": content },
                "4XX": { "$ref": "#/components/responses/Failed" },
            },
        });
    }

    pub fn finish(mut self) -> Value {
        let failed = json!({
            "description": "400: bad input. 403: no token, or another site. 404: no such machine, sandbox or operation. \
                            409: the machine is stopped or asleep. 422: the operation failed.",
            "content": { "application/json": { "schema": self.responses.subschema_for::<Failed>() } },
        });
        json!({
            "openapi": "3.1.0",
            "info": { "title": "Slipway", "version": "1" },
            "paths": self.paths,
            "components": { "responses": { "Failed": failed }, "schemas": self.responses.take_definitions(true) },
        })
    }
}
