//! Splits a `CREATE INDEX`, since no pragma gives an index's expressions or its condition.

#[derive(Debug, Default, PartialEq)]
pub(super) struct IndexSql {
    /// With no comments, and no `ASC` or `DESC`.
    pub parts: Vec<String>,
    /// Its columns are not qualified, since the triggers read the table under other names too.
    pub condition: Option<String>,
}

/// Each quoted text, quoted name and comment is one piece, and so is every other character. A comment becomes a space.
fn pieces(mut sql: &str) -> impl Iterator<Item = &str> {
    const PAIRS: [(&str, &str); 6] = [("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]"), ("--", "\n"), ("/*", "*/")];
    std::iter::from_fn(move || {
        let length = match PAIRS.into_iter().find(|(open, _)| sql.starts_with(open)) {
            Some((open, close)) => {
                sql[open.len()..].find(close).map_or(sql.len(), |end| open.len() + end + close.len())
            }
            None => sql.chars().next()?.len_utf8(),
        };
        let piece;
        (piece, sql) = sql.split_at(length);
        Some(if piece.starts_with("--") || piece.starts_with("/*") { " " } else { piece })
    })
}

fn without_order(part: &str) -> String {
    let part = part.trim();
    let expression = part.trim_end_matches(|char: char| char.is_alphanumeric() || char == '_' || char == '$');
    let is_order = ["ASC", "DESC"].iter().any(|order| part[expression.len()..].eq_ignore_ascii_case(order));
    if is_order { expression.trim_end() } else { part }.to_owned()
}

/// Leaves out each `table.` and `schema.`.
fn unqualified(sql: &str) -> String {
    let (mut kept, mut word_start, mut is_in_word) = (String::new(), 0, false);
    let mut pieces = pieces(sql).peekable();
    while let Some(piece) = pieces.next() {
        let is_point = pieces.peek().is_some_and(|next| next.starts_with(|first: char| first.is_ascii_digit()));
        if piece == "." && !is_point && kept[word_start..].starts_with(|first: char| !first.is_ascii_digit()) {
            kept.truncate(word_start);
            is_in_word = false;
            // Or what follows could join the word before.
            if !kept.is_empty() && !kept.ends_with(' ') {
                kept.push(' ');
                word_start += 1;
            }
            continue;
        }
        let is_quoted = piece.starts_with(['\'', '"', '`', '[']);
        let is_word = is_quoted
            || piece.starts_with(|char: char| !char.is_ascii() || char.is_alphanumeric() || "_$".contains(char));
        // A quoted name goes on only after a doubled quote.
        let goes_on = is_in_word && is_quoted == kept.ends_with(['\'', '"', '`', ']']);
        if is_word && !goes_on {
            word_start = kept.len();
        }
        kept += piece;
        is_in_word = is_word;
    }
    kept
}

impl IndexSql {
    pub fn split(sql: &str) -> Self {
        let mut pieces = pieces(sql).skip_while(|piece| *piece != "(").skip(1);
        let (mut parts, mut part, mut depth) = (Vec::new(), String::new(), 1);
        for piece in pieces.by_ref() {
            depth += i32::from(piece == "(") - i32::from(piece == ")");
            if depth == 0 || depth == 1 && piece == "," {
                parts.push(without_order(&std::mem::take(&mut part)));
            } else {
                part += piece;
            }
            if depth == 0 {
                break;
            }
        }
        let rest: String = pieces.collect();
        Self { parts, condition: rest.trim().get("WHERE".len()..).map(|condition| unqualified(condition.trim())) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qualifiers_go_and_numbers_stay() {
        let sql = r#"t.a > 1. AND .5 < main."t""2".b OR"t"."c" = 't.d' + 1.e2"#;
        assert_eq!(unqualified(sql), r#"a > 1. AND .5 < b OR "c" = 't.d' + 1.e2"#);
    }

    #[test]
    fn quotes_and_comments_hide_punctuation() {
        let sql = "CREATE UNIQUE INDEX \"a (b\" ON t (substr(a, 1) || ')' desc, /* , */ [b,c] || a_desc) -- )\n where b > 1 -- end";
        let parts = ["substr(a, 1) || ')'", "[b,c] || a_desc"].map(String::from).into();
        assert_eq!(IndexSql::split(sql), IndexSql { parts, condition: Some("b > 1".into()) });
        assert_eq!(IndexSql::split(""), IndexSql::default());
    }
}
