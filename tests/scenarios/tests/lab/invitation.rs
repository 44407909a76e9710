//! Invitations as text. Using Tombolo's own type would put its long build before the lab's start.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use tombolo_lab::Run;

use crate::world::World;

pub struct Invitation {
    pub text: String,
}

impl Invitation {
    pub fn read(world: &World, file: &str) -> Result<Self> {
        Ok(Self { text: fs::read_to_string(world.lab.dir().join(file))? })
    }

    pub fn field(&self, name: &str) -> Result<&str> {
        let value = self.text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        Ok(value.with_context(|| format!("the invitation has no {name}"))?.trim_matches('"'))
    }

    /// kubectl on the broker, with this invitation's token, in its namespace.
    pub fn kubectl(&self, world: &World, words: &str) -> Result<Command> {
        self.kubectl_with(world, self.field("token")?, words)
    }

    pub fn kubectl_with(&self, world: &World, token: &str, words: &str) -> Result<Command> {
        let mut kubectl = world.lab.command("kubectl");
        kubectl.args([
            "--kubeconfig=/dev/null",
            "--insecure-skip-tls-verify",
            "--server",
            self.field("broker")?,
            "--token",
            token,
        ]);
        kubectl.args(["-n", self.field("namespace")?]).args(words.split_whitespace());
        Ok(kubectl)
    }

    /// The text that it would have if it had run out in 2020.
    pub fn expired(&self, world: &World) -> Result<String> {
        let old = Self { text: self.text.replace(self.field("expires")?, "2020-01-01T00:00:00Z") };
        let summed = [
            "member",
            "clusterSet",
            "expires",
            "namespace",
            "serviceAccount",
            "certificateAuthority",
            "token",
        ];
        let summed = summed.into_iter().map(|name| old.field(name)).collect::<Result<Vec<_>>>()?;
        let sum = world.lab.command("sha256sum").run_with_input(&summed.join("\n"))?;
        Ok(old.text.replace(old.field("checksum")?, sum.trim_end_matches([' ', '-', '\n'])))
    }
}
