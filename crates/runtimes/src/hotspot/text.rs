//! From the JVM's spelling of names to the programmer's.

/// Decodes modified UTF-8, in which each half of a surrogate pair has three bytes of its own.
pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    let (mut units, mut bytes) = (Vec::new(), bytes.iter().map(|&it| u16::from(it)));
    while let Some(first) = bytes.next() {
        let mut more = || Some(bytes.next().filter(|it| it & 0xc0 == 0x80)? & 0x3f);
        units.push(match first {
            0x01..0x80 => first,
            0xc0..0xe0 => (first & 0x1f) << 6 | more()?,
            0xe0..0xf0 => (first & 0x0f) << 12 | more()? << 6 | more()?,
            _ => return None,
        });
    }
    Some(String::from_utf16_lossy(&units)).filter(|it| !it.is_empty())
}

/// A hidden class has its address after its name, which would differ from run to run.
pub(super) fn class_name(internal: &str) -> String {
    let is_address = |it: &str| it.len() >= 8 && it.bytes().all(|it| it.is_ascii_hexdigit());
    let hidden = internal.rsplit_once("+0x").filter(|it| is_address(it.1));
    hidden.map_or(internal, |it| it.0).replace('/', ".")
}

/// The source file in the directory of the class's package.
pub(super) fn source_path(class: &str, file: &str) -> String {
    match class.rsplit_once('/') {
        Some((package, _)) => format!("{package}/{file}"),
        None => file.to_owned(),
    }
}

/// `(int, String[])` for `(I[Ljava/lang/String;)V`.
pub(super) fn parameters(descriptor: &str) -> Option<String> {
    let (mut rest, mut names) = (descriptor.strip_prefix('(')?, Vec::new());
    while !rest.starts_with(')') {
        let element = rest.trim_start_matches('[');
        let brackets = "[]".repeat(rest.len() - element.len());
        let letter;
        (letter, rest) = element.split_at_checked(1)?;
        let name = match letter {
            "B" => "byte",
            "C" => "char",
            "D" => "double",
            "F" => "float",
            "I" => "int",
            "J" => "long",
            "S" => "short",
            "Z" => "boolean",
            "L" => {
                let class;
                (class, rest) = rest.split_once(';')?;
                class.rsplit('/').next()?
            }
            _ => return None,
        };
        names.push(format!("{name}{brackets}"));
    }
    Some(format!("({})", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_spelled_as_in_source_code() {
        let given = parameters("(I[[Ljava/util/Map$Entry;J)V");
        assert_eq!(given.unwrap(), "(int, Map$Entry[][], long)");
        assert_eq!(parameters("(Lno/End)V"), None);
        assert_eq!(class_name("a/B$$Lambda+0x00007f1234000a08"), "a.B$$Lambda");
        assert_eq!(class_name("a/B+0x1"), "a.B+0x1");
        assert_eq!(source_path("a/b/C$D", "C.kt"), "a/b/C.kt");
        let bytes = b"\xc3\xa9\xed\xa0\xb5\xed\xb1\xa5";
        assert_eq!(decode(bytes).unwrap(), "é𝑥");
        assert_eq!(decode(b"a\0b"), None);
    }
}
