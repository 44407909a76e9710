//! Turns `join`'s flags and files into chart values.

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use tombolo_api::{invitation::Invitation, settings::Settings, text};

use super::Args;
use crate::{helm::Release, terminal};

/// Whoever publishes an image can build the command with its name.
const DEFAULT_IMAGE: Option<&str> = option_env!("TOMBOLO_IMAGE");
const MAX_VALUES_BYTES: usize = 1024 * 1024;

/// Gives `release` its values, and returns the settings that they come to.
pub fn gather(
    release: &mut Release,
    args: &Args,
    invitation: &Invitation,
    is_new: bool,
) -> Result<Settings> {
    if let Some(default) = DEFAULT_IMAGE.filter(|_| is_new) {
        release.add_values(&json!({ "image": image(default) }).to_string())?;
    }
    release.keep_values()?;
    for path in &args.values {
        let bytes = terminal::read(path, MAX_VALUES_BYTES)?;
        let name = path.display();
        ensure!(
            bytes.len() <= MAX_VALUES_BYTES,
            "{name} is over 1 MiB, so it is not a file of chart values"
        );
        let yaml = text::decode(&bytes)
            .with_context(|| format!("{name} is not text: save it as UTF-8"))?;
        // Helm would name our copy of the file.
        if let Err(error) = serde_saphyr::from_str::<Value>(&yaml) {
            let error = error.to_string();
            let problem = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
            bail!("{name} is not YAML: {problem}. Look for tabs and no-break spaces");
        }
        release.add_values(&yaml)?;
    }
    release.add_values(&from_flags(args, invitation).to_string())?;
    args.set.iter().for_each(|assignment| release.set(assignment));
    let rendered: ConfigMap = serde_saphyr::from_str(&release.render("settings.yaml")?)?;
    Settings::from_config_map(&rendered).map_err(|error| anyhow!("in the chart's values: {error}"))
}

fn from_flags(args: &Args, invitation: &Invitation) -> Value {
    let mut values =
        json!({ "invitation": invitation.render(), "invitationSecret": "", "leave": false });
    if let Some(reference) = &args.image {
        values["image"] = image(reference);
    }
    if let Some(cable) = &args.cable {
        values["cable"] = json!(cable);
    }
    if !args.gateways.is_empty() {
        values["gateway"] = json!({ "nodes": args.gateways });
    }
    for (key, ranges) in [("podCIDRs", &args.pod_ranges), ("serviceCIDRs", &args.service_ranges)] {
        if !ranges.is_empty() {
            values[key] = json!(ranges);
        }
    }
    values
}

fn image(reference: &str) -> Value {
    let (name, digest) = reference.split_once('@').unwrap_or((reference, ""));
    // A colon before a slash belongs to the registry's port.
    let (repository, tag) =
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, ""));
    json!({ "repository": repository, "tag": tag, "digest": digest })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_reference_is_split_at_its_tag_and_digest_but_not_its_port() {
        for (reference, parts) in [
            ("localhost/tombolo:dev", ["localhost/tombolo", "dev", ""]),
            ("example.com:5000/tombolo", ["example.com:5000/tombolo", "", ""]),
            (
                "example.com:5000/tombolo:1@sha256:ab",
                ["example.com:5000/tombolo", "1", "sha256:ab"],
            ),
        ] {
            assert_eq!(
                ["repository", "tag", "digest"].map(|key| image(reference)[key].clone()),
                parts
            );
        }
    }
}
