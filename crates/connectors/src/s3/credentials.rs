//! Finds a bucket's region, endpoint and credentials. A table's options come first, then the environment, and then an
//! AWS profile.

use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use tailrace_common::{Error, Result};

use super::profile::{Profile, variable};
use crate::api::Options;
use crate::runtime::net;

/// Returns a builder with the region, the endpoint and the credentials. A table that a client of the server has
/// declared gets them only from its options.
pub fn builder(options: &Options) -> Result<AmazonS3Builder> {
    let (mut builder, profile) = match options.is_clients {
        true => (AmazonS3Builder::new(), Profile::default()),
        false => (AmazonS3Builder::from_env(), Profile::load()?),
    };
    let is_set = |builder: &AmazonS3Builder, key| builder.get_config_value(&key).is_some_and(|value| !value.is_empty());
    for (name, key) in [("region", Key::Region), ("endpoint_url", Key::Endpoint)] {
        if let Some(value) = profile.get(name).filter(|_| !is_set(&builder, key)) {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(region) = options.get("s3.region") {
        builder = builder.with_region(region);
    }
    if let Some(endpoint) = options.get("s3.endpoint") {
        let endpoint = net::url("s3.endpoint", endpoint)?.as_str().trim_end_matches('/').to_owned();
        builder = builder.with_endpoint(&endpoint).with_config(Key::S3Endpoint, endpoint);
    }
    if let Some(credential) = credential_of_options(options)? {
        return Ok(with_credential(builder, credential));
    }
    // Without keys, the library would fetch the machine's own credentials, which clients must not use.
    if options.is_clients {
        return Ok(builder.with_access_key_id("").with_secret_access_key("").with_skip_signature(true));
    }
    let is_anonymous = builder.get_config_value(&Key::SkipSignature).is_some_and(|value| value == "true");
    match is_anonymous || is_set(&builder, Key::AccessKeyId) || is_set(&builder, Key::WebIdentityTokenFile) {
        true => Ok(builder),
        false => with_profile(builder, &profile),
    }
}

fn with_credential(builder: AmazonS3Builder, credential: AwsCredential) -> AmazonS3Builder {
    builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)))
}

/// Returns the keys in a table's options. A session token belongs to its keys, so the environment's token is never
/// added to them.
fn credential_of_options(options: &Options) -> Result<Option<AwsCredential>> {
    let [key_id, secret_key, token] =
        ["s3.access-key", "s3.secret-key", "s3.session-token"].map(|name| options.get(name).map(String::from));
    if [&key_id, &secret_key, &token].iter().all(|value| value.is_none()) {
        return Ok(None);
    }
    let completed = |value: Option<String>, option: &str, name: &str| {
        let lack = || Error::query(format!("the table has some of its keys for S3, but lacks the option '{option}'"));
        value.or_else(|| variable(name).filter(|_| !options.is_clients)).ok_or_else(lack)
    };
    Ok(Some(AwsCredential {
        key_id: completed(key_id, "s3.access-key", "AWS_ACCESS_KEY_ID")?,
        secret_key: completed(secret_key, "s3.secret-key", "AWS_SECRET_ACCESS_KEY")?,
        token: token.filter(|token| !token.is_empty()),
    }))
}

/// Adds the credentials of a profile. If it has none, the library asks the container or the machine for theirs.
fn with_profile(builder: AmazonS3Builder, profile: &Profile) -> Result<AmazonS3Builder> {
    let name = &profile.name;
    if profile.is_missing {
        let error = Error::query(format!("AWS_PROFILE names the profile \"{name}\", which does not exist"));
        return Err(
            error.hint("profiles are in ~/.aws/config and ~/.aws/credentials, which this user must be able to read")
        );
    }
    if let Some((role, token_file)) = profile.get("role_arn").zip(profile.get("web_identity_token_file")) {
        let builder = builder.with_config(Key::RoleArn, role).with_config(Key::WebIdentityTokenFile, token_file);
        let session = profile.get("role_session_name");
        return Ok(session.into_iter().fold(builder, |builder, name| builder.with_config(Key::RoleSessionName, name)));
    }
    let keys = profile.get("aws_access_key_id").zip(profile.get("aws_secret_access_key"));
    // A profile with a role uses its keys only to assume the role, so signing with them would be another identity.
    let methods = ["role_arn", "sso_session", "sso_start_url", "login_session", "credential_process"];
    let method = methods
        .into_iter()
        .find(|method| profile.get(method).is_some())
        .filter(|method| keys.is_none() || *method == "role_arn");
    match (method, keys) {
        (Some(method), _) => Err(Error::unsupported(format!("{method} in the AWS profile \"{name}\""))
            .hint("put its keys in the environment first: eval \"$(aws configure export-credentials --format env)\"")),
        (None, Some((key_id, secret_key))) => {
            let token = profile.get("aws_session_token").map(String::from);
            Ok(with_credential(builder, AwsCredential { key_id: key_id.into(), secret_key: secret_key.into(), token }))
        }
        (None, None) if profile.get("aws_access_key_id").is_some() => {
            Err(Error::query(format!("the AWS profile \"{name}\" has no aws_secret_access_key")))
        }
        (None, None) => Ok(builder),
    }
}
