//! Refuses a document that would take too long or too much memory, before anything is built from it.

use std::cell::Cell;
use std::fmt;
use std::mem::MaybeUninit;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

const MAX_NESTING: usize = 128;

/// Limits the depth of brackets, because the scanner's time is quadratic in it. Syntax errors are
/// left for the parser to report.
pub fn check_nesting(source: &str) -> Result<(), String> {
    if source.matches(['[', '{']).count() <= MAX_NESTING {
        return Ok(());
    }
    let mut parser = MaybeUninit::uninit();
    let mut token = MaybeUninit::uninit();
    let mut depth: usize = 0;
    // SAFETY: the parser is set up before it is used, stays in place, and is freed once, while
    // `source` lives. A token is read only after a scan has written it, and is then freed.
    unsafe {
        if unsafe_libyaml::yaml_parser_initialize(parser.as_mut_ptr()).fail {
            return Ok(());
        }
        unsafe_libyaml::yaml_parser_set_input_string(
            parser.as_mut_ptr(),
            source.as_ptr(),
            source.len() as u64,
        );
        while depth <= MAX_NESTING
            && unsafe_libyaml::yaml_parser_scan(parser.as_mut_ptr(), token.as_mut_ptr()).ok
        {
            let kind = token.assume_init_ref().type_;
            unsafe_libyaml::yaml_token_delete(token.as_mut_ptr());
            match kind {
                unsafe_libyaml::YAML_FLOW_SEQUENCE_START_TOKEN
                | unsafe_libyaml::YAML_FLOW_MAPPING_START_TOKEN => depth += 1,
                unsafe_libyaml::YAML_FLOW_SEQUENCE_END_TOKEN
                | unsafe_libyaml::YAML_FLOW_MAPPING_END_TOKEN => depth = depth.saturating_sub(1),
                unsafe_libyaml::YAML_STREAM_END_TOKEN | unsafe_libyaml::YAML_NO_TOKEN => break,
                _ => {}
            }
        }
        unsafe_libyaml::yaml_parser_delete(parser.as_mut_ptr());
    }
    if depth > MAX_NESTING {
        return Err(format!("its brackets nest deeper than the limit of {MAX_NESTING}"));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_count_only_outside_texts_and_comments() {
        let colours = "printf '\\033[1m\\033[0m' # {\n  ".repeat(200);
        let many = "[".repeat(200);
        for source in
            [format!("script: |\n  {colours}"), format!("a: '{many}' # {many}\nb: x{many}")]
        {
            assert_eq!(check_nesting(&source), Ok(()));
        }
        assert_eq!(check_nesting(&format!("[{}]", "[],".repeat(200))), Ok(()));
        // Brackets in a string do not close an open bracket either.
        assert!(check_nesting(&"[']',".repeat(200)).is_err());
    }
}
