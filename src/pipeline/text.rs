//! Fills in `${variables}` and reads names. A variable's value stays a value whatever it holds, and
//! the text that a store keeps has no comment, location or URL, which is where secrets get written.

use std::collections::BTreeMap;

use datafusion::sql::sqlparser::ast::{Ident, ObjectName};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::Refusal;
use crate::sql::is_word;

/// The text with its variables filled in, line for line, and the text to store.
pub fn resolve(text: &str, variables: &BTreeMap<String, String>) -> Result<(String, String), Refusal> {
    let tokens = Tokenizer::new(&GenericDialect, text)
        .with_unescape(false)
        .tokenize_with_location()
        .map_err(ParserError::from)?;
    let (mut resolved, mut stored) = (String::new(), String::new());
    let (mut rest, mut significant, mut in_options) = (tokens.as_slice(), Vec::new(), false);
    while let [token, after @ ..] = rest {
        let refuse = |message: String| Refusal::new("", format!("{message}{}", token.span.start));
        let value = |name: &str| {
            let value = variables.get(name).cloned().or_else(|| std::env::var(name).ok());
            value.ok_or_else(|| {
                refuse(format!("${{{name}}} has no value; pass --var {name}=VALUE, or set it in the environment"))
            })
        };
        rest = after;
        let spelled = match (&token.token, after) {
            (Token::SingleQuotedString(text), _) => {
                format!("'{}'", fill(text, |name| Ok(value(name)?.replace('\'', "''")))?)
            }
            (Token::Placeholder(dollar), [open, name, close, after @ ..])
                if dollar == "$" && open.token == Token::LBrace && close.token == Token::RBrace =>
            {
                rest = after;
                let value = value(&name.to_string())?;
                let digits = value.strip_prefix('-').unwrap_or(&value);
                if digits.is_empty() || !digits.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter))
                {
                    return Err(refuse(format!(
                        "outside quotes, ${{{name}}} must be a number or a plain name; for text, write '${{{name}}}'"
                    )));
                }
                format!(" {value}")
            }
            (other, _) => other.to_string(),
        };
        resolved += &spelled;
        if matches!(token.token, Token::Whitespace(_)) {
            continue;
        }
        let is_location = |name: &Token| {
            ["location", "url"].contains(&name.to_string().trim_matches(['\'', '"', '`']).to_lowercase().as_str())
        };
        let hidden = in_options && matches!(significant.as_slice(), [.., name, Token::Eq] if is_location(name));
        stored += if hidden { "''" } else { &spelled };
        // Layout is dropped, but two tokens that touched still do.
        stored += if token.token == Token::SemiColon {
            "\n"
        } else if rest.first().is_some_and(|next| matches!(next.token, Token::Whitespace(_))) {
            " "
        } else {
            ""
        };
        significant.push(token.token.clone());
        in_options |= is_word(token, "with")
            && significant
                .get(1)
                .is_some_and(|kind| ["table", "sink"].contains(&kind.to_string().to_lowercase().as_str()));
        if token.token == Token::SemiColon {
            (significant, in_options) = (Vec::new(), false);
        }
    }
    Ok((resolved, stored))
}

fn fill(mut text: &str, value: impl Fn(&str) -> Result<String, Refusal>) -> Result<String, Refusal> {
    let mut filled = String::new();
    while let Some((before, (name, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        filled += before;
        filled += &value(name)?;
        text = after;
    }
    Ok(filled + text)
}

/// Lower case unless quoted, as in DataFusion.
pub fn identifier(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

pub fn table_name(name: &ObjectName) -> Result<String, Refusal> {
    match name.0.as_slice() {
        [only] => only.as_ident().map(identifier).filter(|name| !name.is_empty() && !name.contains('#')),
        _ => None,
    }
    .ok_or_else(|| {
        Refusal::new("", format!("{name} cannot be a name here; write one word, with no schema before it and no '#'"))
    })
}
