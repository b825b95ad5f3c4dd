use std::fmt;
use std::str::FromStr;

const UNITS: [(&str, u32); 5] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10), ("B", 0)];

/// A number of bytes. Every unit is a power of two, and a bare number is GiB, as in Colima.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (number, unit) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let shift = match unit.trim().to_ascii_lowercase().as_str() {
            "b" => Some(0),
            "k" | "kb" | "ki" | "kib" => Some(10),
            "m" | "mb" | "mi" | "mib" => Some(20),
            "" | "g" | "gb" | "gi" | "gib" => Some(30),
            "t" | "tb" | "ti" | "tib" => Some(40),
            _ => None,
        };
        match (number.parse::<f64>(), shift) {
            // The cast saturates, and no caller accepts so large a size.
            (Ok(number), Some(shift)) => {
                Ok(Self((number * (1_u64 << shift) as f64).round() as u64))
            }
            _ => Err(format!("`{text}` is not a size; write it like 4GiB, 1.5G or 512MiB")),
        }
    }
}

impl Size {
    /// Formats the size to one decimal place, for sizes that are measured rather than chosen.
    pub fn roughly(self) -> String {
        let (name, shift) =
            UNITS.into_iter().find(|(_, shift)| self.0 >> shift > 0).unwrap_or(UNITS[4]);
        format!("{:.1}{name}", self.0 as f64 / (1_u64 << shift) as f64)
    }
}

/// Formats the size exactly, in the largest unit that divides it.
impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fits = |(_, shift): &(&str, u32)| self.0 > 0 && self.0.trailing_zeros() >= *shift;
        let (name, shift) = UNITS.into_iter().find(fits).unwrap_or(UNITS[4]);
        write!(formatter, "{}{name}", self.0 >> shift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in [
            "4",
            "4G",
            "4GB",
            "4GiB",
            "4 gib",
            "4Gi",
            " 4.0 g ",
            "4096M",
            "4\u{a0}GB",
            "4294967296B",
        ] {
            assert_eq!(text.parse(), Ok(Size(4 << 30)), "{text}");
        }
        for text in ["", "G", "-4", "4X", "4,5G", "1.2.3", "4e3", "inf", "4 G B"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!("1.5".parse::<Size>().unwrap().to_string(), "1536MiB");
    }
}
