//! Values that are written as one word of text, in a file or in a flag.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserializer, Visitor};

use super::text;

/// Reads any scalar as text, and parses that.
pub fn parse_scalar<'de, T: FromStr<Err = String>, D: Deserializer<'de>>(
    from: D,
    expected: &'static str,
) -> Result<T, D::Error> {
    struct Scalar<T>(&'static str, std::marker::PhantomData<T>);

    impl<T: FromStr<Err = String>> Visitor<'_> for Scalar<T> {
        type Value = T;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.trim().parse().map_err(E::custom)
        }
    }
    // Deserializing as a string keeps the text as written: version 1.30 must not become 1.3.
    from.deserialize_str(Scalar(expected, std::marker::PhantomData))
}

/// Stores a type as the text of its `Display` and `FromStr`.
macro_rules! stored_as_text {
    ($($name:ty: $expected:literal),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::model::scalar::parse_scalar(from, $expected)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }
    )*};
}
pub(crate) use stored_as_text;

/// An enum whose values are words, read in any letter case.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident, $expected:literal, { $($variant:ident = $word:literal),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $(#[doc = concat!("Written `", $word, "`.")] $variant),* }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(given: &str) -> Result<Self, String> {
                match given.to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err($crate::model::scalar::not_a_choice(given, $expected, &[$($word),*])),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str(match self { $(Self::$variant => $word),* })
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "enum": [$($word),*] })
            }
        }

        $crate::model::scalar::stored_as_text!($name: $expected);
    };
}
pub(crate) use choice;

pub fn not_a_choice(given: &str, expected: &str, choices: &[&str]) -> String {
    let nearest = text::nearest(given, choices).unwrap_or_default();
    format!(
        "`{given}` is not {expected}; did you mean `{nearest}`? The choices are {}",
        choices.join(", ")
    )
}
