//! Reads JSON whose shape is not certain.

use serde_json::Value;

/// Returns an empty string if `value` is not a string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns an empty slice if `list` is not an array.
pub fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
