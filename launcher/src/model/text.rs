//! Quotes, escapes and sanitises text for shells, config files and terminals.

/// Quotes one word for a POSIX shell.
pub fn shell_word(word: &str) -> String {
    if !word.is_empty()
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:,@+".contains(&byte))
    {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Quotes one word for fish, where a backslash escapes even inside single quotes.
pub fn fish_word(word: &str) -> String {
    format!("'{}'", word.replace('\\', r"\\").replace('\'', r"\'"))
}

/// Quotes one word for OpenSSH's config, and for other formats in which only a backslash escapes.
pub fn double_quoted(word: &str) -> String {
    format!("\"{}\"", word.replace('\\', r"\\").replace('"', "\\\""))
}

/// Quotes one word of a systemd setting. In a command line, the caller must also double `$`.
pub fn systemd_word(word: &str) -> String {
    double_quoted(word).replace('%', "%%").replace('\n', r"\n")
}

/// Quotes a TOML string, whose escapes are those of JSON.
pub fn toml_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Removes colour codes and other control characters, except newlines and tabs.
pub fn printable(text: &str) -> String {
    let mut plain = String::new();
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        if character == '\x1b' && characters.next_if_eq(&'[').is_some() {
            characters.find(|end| ('@'..='~').contains(end));
        } else if !character.is_control() || matches!(character, '\n' | '\t') {
            plain.push(character);
        }
    }
    plain
}

/// The last `count` non-blank lines, indented for an error message.
pub fn last_lines(text: &str, count: usize) -> String {
    let mut lines: Vec<&str> =
        text.lines().filter(|line| !line.trim().is_empty()).rev().take(count).collect();
    lines.reverse();
    if lines.is_empty() { "  (none)".into() } else { format!("  {}", lines.join("\n  ")) }
}

/// The choice that is most like `given`.
pub fn nearest<'a>(given: &str, choices: &[&'a str]) -> Option<&'a str> {
    let likeness = |choice: &str| strsim::jaro_winkler(&given.to_lowercase(), choice);
    choices.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Rewrites each `slipway` command that `text` quotes, unless it names a profile. `command` gets
/// the words after the first.
pub fn map_commands(text: &str, command: impl Fn(&str) -> String) -> String {
    let rewritten = |piece: &str| match piece.strip_prefix("slipway ") {
        Some(rest) if !rest.contains("--profile") => command(rest),
        _ => piece.into(),
    };
    text.split('`').map(rewritten).collect::<Vec<_>>().join("`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_each_word_back_unchanged() {
        for word in [
            "",
            "plain",
            "a b",
            "it's",
            "$(exit 3)",
            "`x`",
            "a\nb",
            "*",
            "~",
            "A=b",
            "\\",
            "\"",
            "ü",
        ] {
            let script = format!("printf %s {}", shell_word(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), word);
        }
    }

    #[test]
    fn nothing_that_steers_a_terminal_is_printable() {
        assert_eq!(
            printable("\x1b[0;32m OK \x1b[0m\r\n\x1b]0;title\x07\u{9b}x"),
            " OK \n]0;titlex"
        );
    }
}
