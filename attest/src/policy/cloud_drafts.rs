//! The policies that admit an image on each cloud, from its predicted PCRs.

use crate::policy::draft::Draft;
use crate::policy::image::{Covers, Image};
use hex::FromHex;
use secmpi_wire::Assurance;
use std::collections::BTreeMap;

const IMAGE_NAME: &str = "guest";

/// PCR 2 in a real quote from Azure of June 2026. For a time, Azure's firmware measured its own drivers there: until
/// commit 5e4dd96 of microsoft/mu_msvm. Other hosts leave only the separator.
const AZURE_DRIVERS_PCR: &str = "31bab2da1c9a8a6059eac59a4b7e5dec065190a834fce18beb34bf5ccd3e3443";

impl Image {
    /// This image under each firmware of Azure's that is known.
    ///
    /// PCR 2 stays pinned although a paravisor's measurement covers the firmware. UEFI variables can make that firmware
    /// load a driver from the disk, and only PCR 2 would show its code.
    pub fn on_each_azure_firmware(self) -> Vec<Self> {
        let mut with_drivers = self.clone();
        with_drivers.name += ", on firmware that measures its own drivers";
        with_drivers.pcrs.insert(2, FromHex::from_hex(AZURE_DRIVERS_PCR).expect("32 bytes in hex"));
        vec![self, with_drivers]
    }
}

impl Draft {
    /// For confidential VMs on Azure with SEV-SNP, behind any paravisor that Microsoft signs.
    pub fn for_azure(pcrs: BTreeMap<u8, [u8; 32]>) -> Self {
        let image = Image {
            name: IMAGE_NAME.into(),
            pcrs,
            snp_covers: Some(Covers::Paravisor),
            any_signed_paravisor: true,
            ..Image::default()
        };
        Self { minimum: Assurance::Confidential, images: image.on_each_azure_firmware(), ..Self::default() }
    }

    /// For the VMs of one project on Google Cloud.
    pub fn for_google(pcrs: BTreeMap<u8, [u8; 32]>, project: &str) -> Self {
        let images = vec![Image { name: IMAGE_NAME.into(), pcrs, ..Image::default() }];
        Self { minimum: Assurance::Measured, images, google_projects: vec![project.into()], ..Self::default() }
    }

    /// For these instances on AWS.
    pub fn for_aws(nitro_pcrs: BTreeMap<u8, [u8; 48]>, instances: Vec<String>) -> Self {
        let images = vec![Image { name: IMAGE_NAME.into(), nitro_pcrs, ..Image::default() }];
        Self { minimum: Assurance::Measured, images, aws_instances: instances, ..Self::default() }
    }
}
