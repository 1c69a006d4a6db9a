//! What S3's replies mean: its lists and its errors.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};
use rusty_s3::actions::ListObjectsV2;
use ureq::http::Response;

const AMAZON_NAMESPACE: &str = "http://s3.amazonaws.com/doc/2006-03-01/";

/// One page of a list.
pub(crate) struct Page {
    /// Each with its object's size.
    pub keys: Vec<(String, u64)>,
    /// What asks for the next page, if there is one.
    pub next_token: Option<String>,
}

pub(crate) fn parse_page(body: &[u8]) -> Result<Page> {
    let text = in_amazon_namespace(&String::from_utf8_lossy(body)).context("the answer is not an S3 listing")?;
    let page = ListObjectsV2::parse_response(&text).context("the answer is not an S3 listing")?;
    let keys = page.contents.into_iter().filter_map(|object| Some((object.key, object.size?))).collect();
    Ok(Page { keys, next_token: page.next_continuation_token.filter(|token| !token.is_empty()) })
}

/// rusty-s3 reads a list only in Amazon's XML namespace. Google has another, and some servers have none.
fn in_amazon_namespace(page: &str) -> Option<String> {
    let (_, from_root) = page.split_once("<ListBucketResult")?;
    let (_, contents) = from_root.split_once('>')?;
    Some(format!(r#"<ListBucketResult xmlns="{AMAZON_NAMESPACE}">{contents}"#))
}

/// The `Code` of an error's body, such as `NoSuchKey`.
pub(super) fn code(reply: &Response<Vec<u8>>) -> &str {
    let find = || Some(str::from_utf8(reply.body()).ok()?.split_once("<Code>")?.1.split_once('<')?.0);
    let is_code = |code: &&str| code.len() < 64 && code.chars().all(|c| c.is_ascii_alphanumeric());
    find().filter(|_| !reply.status().is_success()).filter(is_code).unwrap_or("")
}

fn is_full(reply: &Response<Vec<u8>>) -> bool {
    reply.status() == 507 || code(reply) == "QuotaExceeded"
}

pub(super) fn may_pass(reply: &Response<Vec<u8>>) -> bool {
    matches!(reply.status().as_u16(), 408 | 429 | 500 | 502..=504) || code(reply) == "RequestTimeout"
}

pub(crate) fn body(reply: Response<Vec<u8>>) -> Result<Vec<u8>> {
    let advice = match (reply.status().as_u16(), code(&reply)) {
        (200..=299, _) => return Ok(reply.into_body()),
        (301 | 307, _) | (_, "AuthorizationQueryParametersError" | "AuthorizationHeaderMalformed") => {
            "; set AWS_REGION to the bucket's region"
        }
        (_, "NoSuchBucket") => "; make the bucket first",
        _ if is_full(&reply) => "; the store is full",
        (_, "ExpiredToken") => {
            "; renew your credentials. For a running job, end any secmpi command that still drives it with `kill \
             -KILL`, and then run `secmpi attach` with the new ones"
        }
        (400..=403, _) => "; check your AWS credentials and their rights",
        _ => "",
    };
    let kind = match reply.status().as_u16() {
        _ if is_full(&reply) => ErrorKind::StorageFull,
        400..=403 => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    };
    let answer = format!("S3 answered {} {}", reply.status().as_u16(), code(&reply));
    Err(io::Error::new(kind, format!("{}{advice}", answer.trim_end())).into())
}

/// Whether other credentials might have been accepted.
pub(super) fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::PermissionDenied)
}
