//! Finds the overlay layers that hold a stopped container's files.

use anyhow::{Result, ensure};
use serde_json::Value;
use slipway_guest::images::Store;

use super::EngineApi;
use crate::model::error::{ErrorCode, Failure};

/// The arguments with which `ctr` prints what [`of_snapshot`] reads.
pub fn snapshot_query<'a>(namespace: &'a str, id: &'a str) -> [&'a str; 7] {
    ["ctr", "--namespace", namespace, "snapshots", "mounts", "/mnt", id]
}

fn from_the_top(upper: Option<&str>, lower: Option<&str>) -> Result<Vec<String>> {
    let all = upper.into_iter().chain(lower.into_iter().flat_map(|list| list.split(':')));
    let all: Vec<String> = all.map(String::from).collect();
    ensure!(
        all.len() > 1,
        Failure::new(
            ErrorCode::Unsupported,
            "the container's files are not on an overlay file system",
            "start it first"
        )
    );
    Ok(all)
}

/// Reads the layers from the mount command that `ctr` prints for a snapshot.
pub fn of_snapshot(command: &str) -> Result<Vec<String>> {
    let option =
        |name: &str| command.trim().split([' ', ',']).find_map(|word| word.strip_prefix(name));
    from_the_top(option("upperdir="), option("lowerdir="))
}

impl EngineApi {
    pub async fn layers_of(&self, store: &Store, inspection: &Value) -> Result<Vec<String>> {
        let Store::Containerd { namespace } = store else {
            let data = &inspection["GraphDriver"]["Data"];
            return from_the_top(data["UpperDir"].as_str(), data["LowerDir"].as_str());
        };
        let query = snapshot_query(namespace, inspection["Id"].as_str().unwrap_or_default());
        of_snapshot(&self.agent.run(self.engine.command(&query)).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_written_layer_comes_first() {
        let printed = "mount -t overlay overlay /mnt -o workdir=/w,upperdir=/3,lowerdir=/2:/1\n";
        assert_eq!(of_snapshot(printed).unwrap(), ["/3", "/2", "/1"]);
        assert!(of_snapshot("mount -t bind /1 /mnt -o rw,rbind").is_err());
    }
}
