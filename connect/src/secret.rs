use std::str::FromStr;

use farside_core::{Error, Result, generate_random_bytes};
use hmac::{Hmac, KeyInit};
use sha2::{Digest, Sha256};

/// The random key that the ranks of one job share.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Generates a random secret.
    ///
    /// # Errors
    /// `System` if the kernel provides no random bytes.
    pub fn generate() -> Result<Self> {
        generate_random_bytes().map(Self)
    }

    /// Derives a secret from any text, with SHA-256.
    pub fn from_passphrase(passphrase: &str) -> Self {
        Self(Sha256::digest(passphrase).into())
    }

    /// Derives a secret that cannot be computed without both `self` and `other`.
    pub fn combine_with(&self, other: &Self) -> Self {
        Self(Sha256::digest([self.0, other.0].as_flattened()).into())
    }

    /// The hexadecimal form, which [`FromStr`] parses.
    pub fn to_hex(&self) -> String {
        hex::encode(self.0)
    }

    pub(crate) fn create_hmac(&self) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0).expect("HMAC takes keys of any length")
    }
}

impl FromStr for Secret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        hex::FromHex::from_hex(text)
            .map(Self)
            .map_err(|cause| Error::invalid_input(format_args!("invalid job secret: {cause}")))
    }
}
