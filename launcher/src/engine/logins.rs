//! The login that the user's `docker login` has stored for an image's registry.

use base64::prelude::{BASE64_STANDARD, Engine};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde_json::{Value, json};

/// Docker's name for its hub in `config.json`.
const HUB: &str = "https://index.docker.io/v1/";

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) | None => HUB,
        Some((first, _)) if first == "localhost" || first.contains(['.', ':']) => first,
        Some(_) => HUB,
    }
}

/// A `config.json` with only the login for `image`. This may block, since a credential helper may
/// prompt the user.
pub fn client_settings(image: &str) -> Result<Option<Value>, CredentialRetrievalError> {
    let registry = registry_of(image);
    let entry = match docker_credential::get_credential(registry) {
        Ok(DockerCredential::IdentityToken(token)) => json!({ "identitytoken": token }),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            json!({ "auth": BASE64_STANDARD.encode(format!("{user}:{password}")) })
        }
        Err(
            CredentialRetrievalError::NoCredentialConfigured
            | CredentialRetrievalError::ConfigNotFound,
        ) => return Ok(None),
        Err(cause) => return Err(cause),
    };
    Ok(Some(json!({ "auths": { registry: entry } })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_name_is_a_registry() {
        for image in ["redis:7", "team/app", "docker.io/library/redis@sha256:1"] {
            assert_eq!(registry_of(image), HUB);
        }
        assert_eq!(
            ["ghcr.io/a/b", "localhost/a", "box:5000/a"].map(registry_of),
            ["ghcr.io", "localhost", "box:5000"]
        );
    }
}
