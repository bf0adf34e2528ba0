//! Reads text as people save it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use chardetng::EncodingDetector;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use unicode_normalization::UnicodeNormalization;

pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    decode(&bytes).with_context(|| format!("cannot use {}", path.display()))
}

/// Text from any usual encoding, with `\n` between lines and one spelling of each accent.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_damaged) = encoding_of(bytes).decode(bytes);
    if is_damaged {
        bail!("it looks like {} but is cut short or damaged; save it again as UTF-8", encoding.name());
    }
    // DOS ended files with Ctrl-Z.
    let text =
        text.trim_end_matches('\x1a').replace("\r\n", "\n").replace(['\r', '\u{85}', '\u{2028}', '\u{2029}'], "\n");
    if let Some(at) = text.find(|letter: char| letter.is_control() && !letter.is_whitespace()) {
        let line = text[..at].matches('\n').count() + 1;
        bail!(
            "line {line} has a control character, so it is binary, UTF-32 or in an unknown encoding; save it as plain UTF-8 text"
        );
    }
    if encoding.is_ascii_compatible() && encoding != UTF_8 {
        refuse_a_mixture(bytes)?;
    }
    // Joined files have byte-order marks in the middle, and pasted text has invisible breaks.
    Ok(text.chars().filter(|letter| !matches!(letter, '\u{feff}' | '\u{200b}' | '\u{2060}' | '\u{ad}')).nfc().collect())
}

/// The encoding, unless a byte-order mark says otherwise.
fn encoding_of(bytes: &[u8]) -> &'static Encoding {
    // chardetng leaves out UTF-16, the only text with zero bytes. The right byte order gives the most ASCII.
    if bytes.contains(&0) {
        let ascii = |encoding: &'static Encoding| encoding.decode(bytes).0.chars().filter(char::is_ascii).count();
        return if ascii(UTF_16BE) > ascii(UTF_16LE) { UTF_16BE } else { UTF_16LE };
    }
    let mut detector = EncodingDetector::new();
    detector.feed(bytes, true);
    detector.guess(None, true)
}

/// Files that were joined can be in two encodings, and reading all in one would garble the rest in silence.
fn refuse_a_mixture(bytes: &[u8]) -> Result<()> {
    let lines = || bytes.split(|&byte| byte == b'\n');
    let utf8_lines = lines().filter_map(|line| std::str::from_utf8(line).ok());
    let utf8_letters = utf8_lines.flat_map(str::chars).filter(|letter| !letter.is_ascii()).count();
    let other_bytes: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    // A few short lines of any encoding are valid UTF-8 by chance.
    match lines().position(|line| std::str::from_utf8(line).is_err()) {
        Some(line) if utf8_letters * 50 > other_bytes => {
            bail!("it is partly UTF-8, but line {} is not; save all of it in one encoding", line + 1)
        }
        _ => Ok(()),
    }
}
