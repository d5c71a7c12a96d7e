//! The usual forms of UUIDs and times, as JSON strings.

/// Whether the text is the pattern, with a digit for each `9` and a hex digit for each `f`.
pub(crate) fn has_pattern(text: &str, pattern: &str) -> bool {
    let fits = |(byte, wanted): (u8, u8)| match wanted {
        b'9' => byte.is_ascii_digit(),
        b'f' => byte.is_ascii_hexdigit(),
        _ => byte == wanted,
    };
    text.len() == pattern.len() && text.bytes().zip(pattern.bytes()).all(fits)
}

pub(crate) fn is_uuid(json: &str) -> bool {
    has_pattern(json, r#""ffffffff-ffff-ffff-ffff-ffffffffffff""#)
}

/// A time as serde writes it: `"2030-01-02T03:04:05.500Z"`.
#[derive(Clone, Copy)]
pub(crate) struct Time<'a> {
    pub date: &'a str,
    pub clock: &'a str,
    /// The digits after the point, less trailing zeros.
    pub fraction: &'a str,
    /// Empty if it has none.
    pub zone: &'a str,
}

impl<'a> Time<'a> {
    /// The ways to write a time in UTC.
    pub const UTC: [&'static str; 3] = ["", "Z", "+00:00"];

    pub fn of(json: &'a str) -> Option<Self> {
        let (start, rest) = json.strip_prefix('"')?.strip_suffix('"')?.split_at_checked(19)?;
        let (date, clock) = start.split_once('T').filter(|_| has_pattern(start, "9999-99-99T99:99:99"))?;
        let (fraction, zone) = match rest.strip_prefix('.') {
            Some(rest) => rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count()),
            None => ("", rest),
        };
        Some(Self { date, clock, fraction: fraction.trim_end_matches('0'), zone })
    }

    /// With this between the date and the clock, and at least this many digits after the point.
    pub fn to_json(self, between: char, digits: usize) -> String {
        let Self { date, clock, fraction, zone } = self;
        let point = if fraction.is_empty() && digits == 0 { "" } else { "." };
        format!("\"{date}{between}{clock}{point}{fraction:0<digits$}{zone}\"")
    }
}
