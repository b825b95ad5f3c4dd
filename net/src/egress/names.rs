//! The names that the guest has resolved to each address.

use std::collections::HashMap;
use std::net::IpAddr;

/// The size of one generation. An address that is not looked up for two generations is forgotten.
const MAX_ADDRESSES: usize = 2048;
const MAX_NAMES_OF_AN_ADDRESS: usize = 32;

#[derive(Default)]
pub(super) struct ResolvedNames {
    recent: HashMap<IpAddr, Vec<String>>,
    earlier: HashMap<IpAddr, Vec<String>>,
}

impl ResolvedNames {
    /// The names of `address`, most recent first.
    pub fn of(&self, address: IpAddr) -> Vec<String> {
        self.recent.get(&address).or(self.earlier.get(&address)).cloned().unwrap_or_default()
    }

    pub fn add(&mut self, address: IpAddr, name: &str) {
        let others = self.of(address).into_iter().filter(|known| known != name);
        let names = [name.into()].into_iter().chain(others).take(MAX_NAMES_OF_AN_ADDRESS).collect();
        self.recent.insert(address, names);
        if self.recent.len() == MAX_ADDRESSES {
            self.earlier = std::mem::take(&mut self.recent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_names_and_addresses_are_kept_and_no_more() {
        let address = |number: usize| IpAddr::from((number as u32).to_be_bytes());
        let mut names = ResolvedNames::default();
        (0..100).chain([90]).for_each(|number| names.add(address(0), &number.to_string()));
        assert_eq!(names.of(address(0))[..2], ["90", "99"]);
        assert_eq!(names.of(address(0)).len(), MAX_NAMES_OF_AN_ADDRESS);
        (1..2 * MAX_ADDRESSES).for_each(|number| names.add(address(number), "a.test"));
        assert!(names.of(address(0)).is_empty() && !names.of(address(MAX_ADDRESSES)).is_empty());
    }
}
