//! Running the wgpu backend on Mesa's software Vulkan driver.

use std::path::PathBuf;
use std::process::Command;

use crate::shell::{add_library_folder, target};
use crate::{Result, tools};

pub struct Lavapipe(PathBuf);

impl Lavapipe {
    pub fn fetch() -> Result<Self> {
        tools::lavapipe().map(Self)
    }

    /// Makes it the command's only adapter, and keeps its compiled shaders out of the user's own cache.
    pub fn select<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let manifest = self.0.join(format!("share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH));
        command.env("VK_DRIVER_FILES", manifest).env("MESA_SHADER_CACHE_DIR", target().join("lavapipe-cache"));
        add_library_folder(command, self.0.join("lib"))
    }
}
