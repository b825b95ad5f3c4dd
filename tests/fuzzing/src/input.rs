//! Ways to read an input that leave most of its meaning when a byte is added or removed.

use serde_json::{Value, json};

const SEPARATOR: &[u8] = b"\xfe\xa5";
const MAX_PIECES: usize = 64;

/// The input that has these [`pieces`].
pub fn joined(pieces: &[impl AsRef<[u8]>]) -> Vec<u8> {
    pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(SEPARATOR)
}

pub fn pieces(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    let next = move || {
        let bytes = rest?;
        let end = bytes.windows(SEPARATOR.len()).position(|pair| pair == SEPARATOR);
        rest = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    };
    std::iter::from_fn(next).take(MAX_PIECES)
}

/// The first `N` bytes, with zeros for those that are missing, and the rest.
pub fn fields<const N: usize>(piece: &[u8]) -> ([u8; N], &[u8]) {
    let field = |at: usize| piece.get(at).copied().unwrap_or(0);
    (std::array::from_fn(field), piece.get(N..).unwrap_or_default())
}

/// A document that is still JSON, with one change for each piece of `input`.
pub fn altered(document: &Value, input: &[u8]) -> Value {
    let mut document = document.clone();
    for piece in pieces(input).filter(|piece| !piece.is_empty()) {
        // Each of these picks a child, until one is zero.
        let ([path @ .., kind], rest) = fields::<7>(piece);
        let place = path.iter().take_while(|step| **step > 0).fold(&mut document, child);
        let number = u64::from_le_bytes(fields(rest).0);
        match (kind % 8, place) {
            (0, Value::Array(items)) => items.truncate(number as usize),
            (1, Value::Array(items)) => items.extend(items.last().cloned()),
            (2, place) => *place = String::from_utf8_lossy(rest).into(),
            (3, place) => {
                *place = [json!(null), json!(true), json!([]), json!({})][rest.len() % 4].take()
            }
            (4, place) => *place = (!number).into(),
            (_, place) => *place = number.into(),
        }
    }
    document
}

fn child<'a>(parent: &'a mut Value, step: &u8) -> &'a mut Value {
    let among = |count: usize| usize::from(step - 1).checked_rem(count);
    let key = parent.as_object().and_then(|map| map.keys().nth(among(map.len())?).cloned());
    match (key, parent.as_array().and_then(|items| among(items.len()))) {
        (Some(key), _) => &mut parent[key],
        (_, Some(index)) => &mut parent[index],
        _ => parent,
    }
}
