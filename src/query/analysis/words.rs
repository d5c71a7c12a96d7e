//! What a text's tokens tell. This holds for SQL that does not parse, too.

use std::collections::BTreeSet;

use sqlparser::dialect::{Dialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::facts::{Outcome, unsupported};
use crate::engine::{Calls, Grammar};

/// A longer text is not analyzed.
const LONGEST_TEXT: usize = 64 * 1024;
/// Nor is one whose parentheses nest deeper.
const DEEPEST_PARENTHESES: usize = 40;

/// The first words of statements that write, lock, or change the session.
const VERBS: &str = "abort alter analyse analyze attach begin call checkpoint close cluster comment commit copy create \
    deallocate declare delete detach discard do drop end execute fetch grant import insert listen load lock merge move notify \
    pragma prepare reassign refresh reindex release replace reset revoke rollback savepoint security set start truncate \
    unlisten update vacuum";

/// What kind of text it is.
pub(crate) enum Text {
    /// One statement that begins as a query does.
    Query(Words),
    /// The database may answer it, but we cannot see into it, for this reason.
    Unread(String),
    /// It is empty, has several statements, or is not a read.
    Refused,
}

pub(crate) struct Words {
    /// The length of the statement, without a semicolon and what follows that.
    pub length: usize,
    pub calls: Calls,
    /// The names that follow a dot.
    pub dotted: BTreeSet<String>,
    /// The number of its last parameter.
    pub parameters: usize,
}

pub(super) fn dialect(grammar: Grammar) -> &'static dyn Dialect {
    match grammar {
        Grammar::Postgres => &PostgreSqlDialect {},
        Grammar::Sqlite => &SQLiteDialect {},
    }
}

/// Its tokens without spaces and comments, as far as they can be read, and whether that is to its end.
fn tokenize(sql: &str, grammar: Grammar) -> (Vec<TokenWithSpan>, bool) {
    let mut tokens = Vec::new();
    let is_whole = Tokenizer::new(dialect(grammar), sql).tokenize_with_location_into_buf(&mut tokens).is_ok();
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    (tokens, is_whole)
}

/// The tokens to parse. Each `?` is given its number, so that it means the same in other statements.
pub(super) fn tokens_to_parse(sql: &str, grammar: Grammar) -> Outcome<Vec<TokenWithSpan>> {
    if sql.len() > LONGEST_TEXT {
        return unsupported("a view that is too long");
    }
    let (mut tokens, is_whole) = tokenize(sql, grammar);
    let (mut depth, mut count, mut styles) = (0_usize, 0, BTreeSet::new());
    for token in &mut tokens {
        match &mut token.token {
            Token::LParen if depth == DEEPEST_PARENTHESES => return unsupported("parentheses that nest too deeply"),
            Token::LParen => depth += 1,
            Token::RParen => depth = depth.saturating_sub(1),
            Token::Placeholder(name) if name == "?" => {
                styles.insert(None);
                count += 1;
                *name = format!("${count}");
            }
            Token::Placeholder(name) => _ = styles.insert(name.chars().next()),
            // sqlparser would print these as if their quotes were escaped already.
            Token::SingleQuotedString(text) | Token::NationalStringLiteral(text)
                if text.contains("''") || text.contains("\\'") =>
            {
                return unsupported("a literal that cannot be printed");
            }
            Token::Word(word) if word.value.contains(['"', '\'', '`']) => return unsupported("a quote in a name"),
            _ => {}
        }
    }
    match is_whole && styles.len() <= 1 {
        true => Ok(tokens),
        false => unsupported("several styles of parameter, or a token that cannot be read"),
    }
}

/// Every name in a text, folded. SQLite takes a string for a name, too.
pub(crate) fn names_in(sql: &str, grammar: Grammar) -> Vec<String> {
    let name = |token: TokenWithSpan| match token.token {
        Token::Word(word) => Some(grammar.fold(&word.value, word.quote_style.is_some())),
        Token::SingleQuotedString(text) => Some(grammar.fold(&text, true)),
        _ => None,
    };
    tokenize(sql, grammar).0.into_iter().filter_map(name).collect()
}

fn offset_of(sql: &str, at: Location) -> usize {
    let before: usize = sql.split_inclusive('\n').take(at.line as usize - 1).map(str::len).sum();
    before + sql[before..].chars().take(at.column as usize - 1).map(char::len_utf8).sum::<usize>()
}

impl Text {
    pub fn read(sql: &str, grammar: Grammar) -> Self {
        let is_long = sql.len() > LONGEST_TEXT;
        // The start of a long text tells enough, unless a second statement may follow.
        let has_semicolon = sql.trim_end().trim_end_matches(';').contains(';');
        let is_cut = is_long && !has_semicolon;
        let (tokens, is_whole) = tokenize(if is_cut { &sql[..sql.floor_char_boundary(4096)] } else { sql }, grammar);
        let end = tokens.iter().position(|token| token.token == Token::SemiColon).unwrap_or(tokens.len());
        let (statement, rest) = tokens.split_at(end);
        let first = match statement.iter().map(|token| &token.token).find(|token| **token != Token::LParen) {
            Some(Token::Word(word)) => word.value.to_ascii_lowercase(),
            None if is_whole && !is_cut => return Self::Refused,
            _ => String::new(),
        };
        // PostgreSQL itself refuses a second statement.
        let may_hide_more = !is_whole && has_semicolon && grammar == Grammar::Sqlite;
        let has_more = may_hide_more || rest.iter().any(|token| token.token != Token::SemiColon);
        if has_more || VERBS.split(' ').any(|verb| verb == first) {
            Self::Refused
        } else if is_long {
            Self::Unread(format!("it is longer than {LONGEST_TEXT} bytes"))
        } else if !is_whole || !["select", "with", "values", "table"].contains(&&*first) {
            Self::Unread("it is not a query that can be read".into())
        } else {
            Self::Query(Words::of(
                statement,
                rest.first().map_or(sql.len(), |end| offset_of(sql, end.span.start)),
                grammar,
            ))
        }
    }
}

impl Words {
    /// `None` if its tokens cannot be read.
    pub fn of_view(definition: &str, grammar: Grammar) -> Option<Self> {
        let (tokens, is_whole) = tokenize(definition, grammar);
        is_whole.then(|| Self::of(&tokens, definition.len(), grammar))
    }

    fn of(tokens: &[TokenWithSpan], length: usize, grammar: Grammar) -> Self {
        let mut words = Self { length, calls: Calls::default(), dotted: BTreeSet::new(), parameters: 0 };
        let at = |place: usize| tokens.get(place).map(|token| &token.token);
        // For each open parenthesis, whether it is a CAST's.
        let mut are_casts = Vec::new();
        for (place, token) in tokens.iter().enumerate() {
            let (before, calls) = (at(place.wrapping_sub(1)), &mut words.calls);
            match &token.token {
                Token::Word(word) => {
                    let name = grammar.fold(&word.value, word.quote_style.is_some());
                    let follows_as = matches!(before, Some(Token::Word(it)) if it.value.eq_ignore_ascii_case("as"));
                    let is_called = at(place + 1) == Some(&Token::LParen);
                    let is_dotted = before == Some(&Token::Period);
                    // A schema's name may come between.
                    let lead = if is_dotted { at(place.wrapping_sub(3)) } else { before };
                    let is_type = match lead {
                        Some(Token::Word(it)) => it.value.eq_ignore_ascii_case("as") && are_casts.last() == Some(&true),
                        lead => lead == Some(&Token::DoubleColon),
                    };
                    let kinds = [
                        (is_type, &mut calls.cast_to),
                        (is_called, &mut calls.functions),
                        (is_dotted, &mut words.dotted),
                        (true, &mut calls.names),
                        (word.quote_style.is_none() && !is_dotted && !follows_as, &mut calls.keywords),
                    ];
                    for (_, names) in kinds.into_iter().filter(|(is_so, _)| *is_so) {
                        names.insert(name.clone());
                    }
                }
                Token::SingleQuotedString(text)
                | Token::EscapedStringLiteral(text)
                | Token::UnicodeStringLiteral(text)
                | Token::NationalStringLiteral(text) => calls.literals.push(text.clone()),
                Token::DollarQuotedString(text) => calls.literals.push(text.value.clone()),
                Token::Placeholder(name) => {
                    words.parameters = words.parameters.max(parameter_of(name).unwrap_or(words.parameters + 1));
                }
                Token::LParen => {
                    are_casts.push(matches!(before, Some(Token::Word(it)) if it.value.eq_ignore_ascii_case("cast")))
                }
                Token::RParen => _ = are_casts.pop(),
                Token::Number(..) | Token::Comma | Token::Period => {}
                symbol => calls.symbols.push_str(&symbol.to_string()),
            }
        }
        words
    }
}

pub(super) fn parameter_of(placeholder: &str) -> Option<usize> {
    placeholder.strip_prefix(['$', '?'])?.parse().ok().filter(|number| (1..=usize::from(u16::MAX)).contains(number))
}
