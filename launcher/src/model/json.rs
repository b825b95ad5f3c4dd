//! Reads JSON whose shape is not certain.

use serde_json::Value;

/// There are none if it is no list.
pub fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
