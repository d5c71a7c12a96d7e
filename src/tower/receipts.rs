//! Receipts in HTTP: a cookie for browsers, and a header for other clients.

use cookie::time::Duration;
use cookie::{Cookie, SameSite};
use http::header::{CACHE_CONTROL, COOKIE, FORWARDED, ORIGIN, SET_COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use crate::Receipt;

const RECEIPT: HeaderName = HeaderName::from_static("flowstore-receipt");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// Well past the default staleness bound, by which every cache has the write or is not read.
const COOKIE_LIFE: Duration = Duration::minutes(1);

/// Services on one host share their cookies, whatever their ports. So each database has its own.
fn cookie_name(database: u64) -> String {
    format!("flowstore-{database}")
}

/// The parts of a header's values. One that is not text, such as another program's cookie, hides no other.
fn parts<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
    separators: &'a [u8],
) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter();
    let parts = values.flat_map(|value| value.as_bytes().split(|byte| separators.contains(byte)));
    parts.filter_map(|part| str::from_utf8(part.trim_ascii()).ok())
}

/// The receipts that a request brings. What does not parse is left out.
pub(super) fn read(headers: &HeaderMap, database: u64) -> Vec<Receipt> {
    let cookies = parts(headers, &COOKIE, b";").filter_map(|part| Cookie::parse(part).ok());
    let name = cookie_name(database);
    let in_cookies = cookies.filter(|cookie| cookie.name() == name).filter_map(|cookie| cookie.value().parse().ok());
    parts(headers, &RECEIPT, b",").filter_map(|part| part.parse().ok()).chain(in_cookies).collect()
}

/// Whether the client used HTTPS, as the server, a proxy or the browser tells. A browser sends `Origin` with any
/// request that may write. A client that lies only changes its own cookie.
pub(super) fn is_over_tls(uri: &Uri, headers: &HeaderMap) -> bool {
    let is_https = |scheme: &str| scheme.trim_matches('"').eq_ignore_ascii_case("https");
    let mut forwarded = parts(headers, &FORWARDED, b",;").filter_map(|pair| pair.split_once('='));
    uri.scheme_str().is_some_and(is_https)
        || parts(headers, &FORWARDED_PROTO, b",").any(is_https)
        || forwarded.any(|(name, value)| name.eq_ignore_ascii_case("proto") && is_https(value))
        || parts(headers, &ORIGIN, b" ").any(|origin| origin.starts_with("https://"))
}

/// Adds to the headers that the handler has set, and replaces none.
pub(super) fn write(headers: &mut HeaderMap, receipt: &Receipt, database: u64, is_over_tls: bool) {
    let cookie = Cookie::build((cookie_name(database), receipt.to_string()))
        .http_only(true)
        .same_site(SameSite::Lax)
        .path("/")
        .max_age(COOKIE_LIFE)
        // Over plain HTTP, a browser would drop a secure cookie.
        .secure(is_over_tls);
    for (name, text) in [(SET_COOKIE, cookie.to_string()), (RECEIPT, receipt.to_string())] {
        headers.append(name, HeaderValue::try_from(text).expect("a receipt has only letters, digits and dots"));
    }
    // A shared cache would hand this receipt to other clients, in place of their later ones.
    headers.append(CACHE_CONTROL, HeaderValue::from_static("private"));
}
