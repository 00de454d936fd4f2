//! Functions that only a running process can name.

/// A language whose functions are not in any binary. The numbers are part of the file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Language {
    /// On CPython.
    Python = 1,
    /// And whatever else runs on HotSpot.
    Java = 2,
    /// On V8.
    JavaScript = 3,
}

impl Language {
    /// In the order of their numbers.
    pub const ALL: &[Self] = &[Self::Python, Self::Java, Self::JavaScript];

    /// For people.
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "Python",
            Self::Java => "Java",
            Self::JavaScript => "JavaScript",
        }
    }
}

/// A function of a program in such a language.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Function {
    /// What it is written in.
    pub language: Language,
    /// With its class, where the language has one.
    pub name: String,
    /// Such as `(int, String)`, in a language with overloads. Otherwise empty.
    pub parameters: String,
    /// Its source, or empty.
    pub file: String,
    /// Its first line, or 0.
    pub start_line: u32,
    /// Where it starts on that line, from 1, or 0.
    pub start_column: u32,
}

impl Function {
    /// One without parameters.
    pub fn new(language: Language, name: String, file: String, start_line: u32) -> Self {
        Self {
            language,
            name,
            parameters: String::new(),
            file,
            start_line,
            start_column: 0,
        }
    }

    /// Stands where frames or a name are missing, and shows as `[what]`.
    pub fn placeholder(language: Language, what: &str) -> Self {
        Self::new(language, format!("[{what}]"), String::new(), 0)
    }

    /// Whether it is a [`placeholder`](Self::placeholder).
    pub fn is_placeholder(&self) -> bool {
        self.file.is_empty() && self.name.starts_with('[')
    }
}
