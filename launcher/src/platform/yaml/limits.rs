//! Refuses a document that would take too long or too much memory, before anything is built from it.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

const MAX_NESTING: usize = 128;

/// The scanner's time grows with the square of the depth of brackets, so they are counted first.
pub fn check_nesting(source: &str) -> Result<(), String> {
    let mut depth: usize = 0;
    for byte in source.bytes() {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_NESTING {
            return Err(format!("its brackets nest deeper than the limit of {MAX_NESTING}"));
        }
    }
    Ok(())
}

pub fn check_expansion(source: &str, max_bytes: usize) -> Result<(), serde_yaml::Error> {
    let budget = Budget { left: &Cell::new(max_bytes), max_bytes };
    budget.deserialize(serde_yaml::Deserializer::from_str(source)).map_err(|error| {
        // The library has a limit of its own on aliases, with a message that explains nothing.
        if error.to_string().contains("repetition limit") { budget.exhausted() } else { error }
    })
}

/// Walks a document, charging for each value what it would take to write out.
#[derive(Clone, Copy)]
struct Budget<'a> {
    left: &'a Cell<usize>,
    max_bytes: usize,
}

impl Budget<'_> {
    fn exhausted<E: de::Error>(self) -> E {
        E::custom(format!(
            "its aliases expand past the limit of {} MiB; write the values out",
            self.max_bytes >> 20
        ))
    }

    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        self.left.set(self.left.get().checked_sub(bytes + 1).ok_or_else(|| self.exhausted())?);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! short_scalars {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E: de::Error>(self, $(_: $kind)?) -> Result<(), E> {
            self.spend(0)
        })*
    };
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("YAML")
    }

    short_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64),
        visit_unit(),
        visit_none()
    );

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        self.spend(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        self.spend(0)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}
