//! Makes a bundle: the certificates and revocation lists with which reports can be checked offline.

use crate::error::{Error, Result};
use crate::evidence::SnpEvidence;
use crate::policy::product::Product;
use crate::policy::rules::Policy;
use crate::policy::sections::SnpRules;
use crate::service::vendor::Vendor;
use crate::service::vendor::item::Item;
use crate::service::vendor::pool::Pool;
use crate::time::Time;
use crate::verify::snp::chain::{Authority, Genuine, issued};
use crate::verify::snp::report::KeyKind;
use crate::x509::Crl;
use std::path::{Path, PathBuf};

/// What to put in a bundle.
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    /// Reports whose VCEK, chain and revocation list are needed.
    pub reports: Vec<PathBuf>,
    /// Products whose chains and revocation lists are needed, for hosts that supply their own VCEK or VLEK.
    pub products: Vec<Product>,
    /// Certificates and revocation lists that were obtained in another way.
    pub files: Vec<PathBuf>,
    /// Where to ask for what is missing. Without it, nothing is asked.
    pub key_service: Option<String>,
}

impl Policy {
    /// Checks that the bundle which this policy names, if any, can be read and holds only what AMD signed.
    pub fn check_bundle(&self) -> Result<()> {
        let rules = &self.0.snp;
        let Some(path) = &rules.bundle else { return Ok(()) };
        check_signed(&Vendor::new(rules, None)?.bundle, rules).map_err(|cause| Error::file(path, cause))
    }
}

impl Bundle {
    /// Creates the bundle at `path`, or adds to it and renews its lists. Returns lines that describe it.
    pub fn write(&self, path: &Path, at: Time) -> Result<Vec<String>> {
        self.key_service
            .as_deref()
            .map(crate::policy::sections::check_key_service)
            .transpose()
            .map_err(Error::Input)?;
        let rules = SnpRules { key_service: self.key_service.clone(), ..SnpRules::default() };
        self.write_under(&rules, Vendor::user_cache(), path, at)
    }

    pub(crate) fn write_under(
        &self,
        rules: &SnpRules,
        cache: Option<PathBuf>,
        path: &Path,
        at: Time,
    ) -> Result<Vec<String>> {
        let mut vendor = Vendor::new(rules, cache)?;
        let existing = Some(path).filter(|path| path.exists());
        for file in existing.into_iter().chain(self.files.iter().map(PathBuf::as_path)) {
            vendor.bundle.add_file(file)?;
        }
        let mut pool = vendor.bundle.clone();
        for file in &self.reports {
            add_report(&mut pool, &vendor, file, rules, at).map_err(|cause| match cause {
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
        check_signed(&pool, rules)?;
        drop_superseded(&mut pool.crls, at);
        if pool.to_pem().is_empty() {
            return Err(Error::Input("there is nothing to bundle: name a key service, or add files".into()));
        }
        pool.save(path).map_err(|cause| Error::file(path, cause))?;
        Ok(products.into_iter().map(|product| describe(&pool, Authority::of(product, rules), at)).collect())
    }
}

fn add_report(pool: &mut Pool, vendor: &Vendor, file: &Path, rules: &SnpRules, at: Time) -> Result<()> {
    let evidence = SnpEvidence { report: crate::service::saved::read_report(file)?.0, host_table: Vec::new() };
    let collateral = vendor.collateral(&evidence, rules, at)?;
    let genuine = Genuine::verify(&evidence.report, &collateral, rules, at)?;
    let crls = collateral.crls.iter().map(|der| Crl::parse(der)).collect::<Result<_, _>>()?;
    pool.extend(&Pool { veks: vec![genuine.vek], authorities: vec![genuine.intermediate], crls });
    Ok(())
}

/// Appraisal would pass over anything that AMD did not sign, but by then the user is offline.
fn check_signed(pool: &Pool, rules: &SnpRules) -> Result<()> {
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
