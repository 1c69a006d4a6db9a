//! Makes a bundle: the certificates and revocation lists with which reports can be checked offline.

use crate::error::{Error, Result};
use crate::evidence::SnpEvidence;
use crate::policy::draft::{AMD_KEY_SERVICE, INTEL_KEY_SERVICE};
use crate::policy::product::Product;
use crate::policy::rules::{Policy, Rules};
use crate::policy::sections::{SnpRules, check_key_service};
use crate::service::saved::report::{Signed, read_report};
use crate::service::vendor::Vendor;
use crate::service::vendor::item::Item;
use crate::service::vendor::pool::Pool;
use crate::time::Time;
use crate::verify::snp::chain::{Authority, Genuine, issued};
use crate::verify::snp::report::KeyKind;
use crate::verify::tdx::collateral::Family;
use crate::x509::Crl;
use secmpi_wire::Assurance;
use std::path::{Path, PathBuf};

/// What to put in a bundle.
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    /// SNP reports whose VCEK, chain and revocation list are needed, and TDX quotes whose collateral is.
    pub reports: Vec<PathBuf>,
    /// Products whose chains and revocation lists are needed, for hosts that supply their own VCEK or VLEK.
    pub products: Vec<Product>,
    /// Certificates and revocation lists that were obtained in another way.
    pub files: Vec<PathBuf>,
    /// Where to ask for what is missing. Without it, nothing is asked.
    pub key_service: Option<String>,
}

impl Policy {
    /// Checks that the bundles which this policy names can be read, and hold only what the vendors signed.
    pub fn check_bundle(&self) -> Result<()> {
        for path in self.0.snp.bundle.iter().chain(&self.0.tdx.bundle) {
            let mut pool = Pool::default();
            pool.add_file(path)?;
            check_signed(&pool, &self.0).map_err(|cause| Error::file(path, cause))?;
        }
        Ok(())
    }
}

impl Bundle {
    /// Creates the bundle at `path`, or adds to it and renews its lists. Returns lines that describe it.
    pub fn write(&self, path: &Path, at: Time) -> Result<Vec<String>> {
        self.key_service.as_deref().map(check_key_service).transpose().map_err(Error::Input)?;
        let Policy(mut rules) = Policy::builtin(Assurance::Confidential);
        // A bundle may serve both vendors, and the service of one knows nothing of the other.
        let other_than = |service: &str| self.key_service.clone().filter(|url| url.trim_end_matches('/') != service);
        (rules.snp.key_service, rules.tdx.key_service) = (other_than(INTEL_KEY_SERVICE), other_than(AMD_KEY_SERVICE));
        self.write_under(&rules, Vendor::user_cache(), path, at)
    }

    pub(crate) fn write_under(
        &self,
        all_rules: &Rules,
        cache: Option<PathBuf>,
        path: &Path,
        at: Time,
    ) -> Result<Vec<String>> {
        let (rules, mut vendor) = (&all_rules.snp, Vendor::new(all_rules, cache)?);
        let existing = Some(path).filter(|path| path.exists());
        for file in existing.into_iter().chain(self.files.iter().map(PathBuf::as_path)) {
            vendor.bundle.add_file(file)?;
        }
        let mut pool = vendor.bundle.clone();
        for file in &self.reports {
            add_report(&mut pool, &vendor, file, all_rules, at).map_err(|cause| match cause {
                Error::File { .. } => cause,
                _ => Error::file(file, cause),
            })?;
        }
        let held = |product: &Product| {
            let authority = Authority::of(*product, rules);
            pool.veks.iter().any(|vek| vek.product == *product) || pool.crls.iter().any(|crl| authority.issued_crl(crl))
        };
        let products: Vec<Product> =
            Product::ALL.into_iter().filter(|p| self.products.contains(p) || held(p)).collect();
        for &product in &products {
            let providers = self.products.contains(&product).then_some(KeyKind::Vlek);
            let lists = [KeyKind::Vcek].into_iter().chain(providers).map(|kind| Item::Crl(product, kind));
            for item in lists.chain(providers.map(|kind| Item::Chain(product, kind))) {
                let fetched = vendor.renew(&item, rules)?;
                fetched.into_iter().for_each(|fetched| pool.extend(&fetched));
            }
        }
        let families = renew_collateral(&mut pool, &vendor, all_rules)?;
        check_signed(&pool, all_rules)?;
        drop_superseded(&mut pool.crls, at);
        if pool.to_pem().is_empty() {
            return Err(Error::Input(
                "there is nothing to bundle: name a key service with --key-service, or add files with --add".into(),
            ));
        }
        pool.save(path).map_err(|cause| Error::file(path, cause))?;
        let amd = products.into_iter().map(|product| describe(&pool, Authority::of(product, rules), at));
        let intel = families.iter().zip(&pool.intel).map(|(family, set)| match set.validity().map(|valid| valid.end) {
            Some(end) if end > at => format!("TDX {}: collateral that is fresh until {end}", family.fmspc),
            _ => format!("TDX {}: STALE collateral", family.fmspc),
        });
        Ok(amd.chain(intel).collect())
    }
}

fn add_report(pool: &mut Pool, vendor: &Vendor, file: &Path, all_rules: &Rules, at: Time) -> Result<()> {
    let evidence = match read_report(file)? {
        Signed::Snp { report, host_table, .. } => SnpEvidence { report, host_table },
        Signed::Tdx(quote) => return vendor.intel_collateral(&quote, all_rules, at).map(|set| pool.intel.push(set)),
        Signed::Nitro(_) => return Err(Error::Input("a NitroTPM document holds all that it needs".into())),
    };
    let rules = &all_rules.snp;
    let collateral = vendor.collateral(&evidence, rules, at)?;
    let genuine = Genuine::verify(&evidence.report, &collateral, rules, at)?;
    let crls = collateral.crls.iter().map(|der| Crl::parse(der)).collect::<Result<_, _>>()?;
    pool.extend(&Pool { veks: vec![genuine.vek], authorities: vec![genuine.intermediate], crls, intel: Vec::new() });
    Ok(())
}

/// Leaves the newest of Intel's collateral for each family of platforms, and returns those in the same order.
fn renew_collateral(pool: &mut Pool, vendor: &Vendor, rules: &Rules) -> Result<Vec<Family>> {
    check_intels(pool, rules)?;
    let mut families: Vec<Family> = pool.intel.iter().filter_map(|set| set.family()).collect();
    families.sort();
    families.dedup();
    for &family in &families {
        vendor.renew_family(family, rules)?.into_iter().for_each(|fetched| pool.extend(&fetched));
    }
    let newest =
        |family: &Family| pool.intel.iter().filter(|set| set.family() == Some(*family)).max_by_key(|set| set.recency());
    pool.intel = families.iter().filter_map(newest).cloned().collect();
    Ok(families)
}

fn check_intels(pool: &Pool, rules: &Rules) -> Result<()> {
    let foreign = || Error::Input("some TDX collateral is not signed by Intel; remove it".into());
    pool.intel.iter().all(|set| set.is_intels(rules)).then_some(()).ok_or_else(foreign)
}

/// Appraisal would pass over anything that AMD did not sign, but by then the user is offline.
fn check_signed(pool: &Pool, rules: &Rules) -> Result<()> {
    check_intels(pool, rules)?;
    let rules: &SnpRules = &rules.snp;
    let roots = Product::ALL.map(|product| Authority::of(product, rules));
    let issuers = || pool.authorities.iter().chain(roots.iter().map(|root| root.signing_key));
    let authorities = pool.authorities.iter().filter(|found| !roots.iter().any(|root| root.issued(found)));
    let veks = pool.veks.iter().map(|vek| &vek.certificate).filter(|vek| !issuers().any(|issuer| issued(issuer, vek)));
    let crls = pool.crls.iter().filter(|crl| !roots.iter().any(|root| root.issued_crl(crl)));
    let mut foreign =
        authorities.chain(veks).map(|found| found.issuer()).chain(crls.map(|crl| &crl.parsed.tbs_cert_list.issuer));
    foreign.next().map_or(Ok(()), |issuer| {
        let issuer = crate::error::printable(&issuer.to_string());
        Err(Error::Input(format!(
            "something from \"{issuer}\" does not chain to AMD's roots; remove it, or add its chain"
        )))
    })
}

fn drop_superseded(crls: &mut Vec<Crl>, at: Time) {
    let all = crls.clone();
    let newer =
        |old: &Crl, new: &Crl| new.parsed.tbs_cert_list.issuer == old.parsed.tbs_cert_list.issuer && new.is_fresh(at);
    crls.retain(|crl| crl.expires() > at || !all.iter().any(|other| newer(crl, other)));
}

fn describe(pool: &Pool, authority: Authority, at: Time) -> String {
    let keys = pool.veks.iter().filter(|vek| vek.product == authority.product).map(|vek| &vek.certificate.der);
    let count = keys.collect::<std::collections::HashSet<_>>().len();
    let list = match pool.crls.iter().filter(|crl| authority.issued_crl(crl)).map(Crl::expires).max() {
        Some(expires) if expires > at => format!("a revocation list that is fresh until {expires}"),
        Some(expires) => format!("a STALE revocation list, which expired at {expires}"),
        None => "NO revocation list".into(),
    };
    format!("{}: {count} VCEK or VLEK, {list}", authority.product)
}
