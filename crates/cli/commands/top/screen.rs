//! The screen of `prec top`: what it shows, and what the keys do.

use std::sync::mpsc::Receiver;

use crossterm::event::{Event as TerminalEvent, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::Attribute;
use prec_report::Style;
use prec_report::query::Function;
use signal_hook::consts::{SIGCONT, SIGINT, SIGTSTP};
use signal_hook::low_level::emulate_default_handler;

use super::Event;
use super::frame::{Frame, Table};
use super::terminal::{Line, Terminal};

/// The heading, the first note and the table's title.
const TOP_LINES: usize = 4;
const MAX_ROWS: usize = 1000;

/// A function's name and binary, which stay the same from one frame to the next.
type Name = (String, String);

#[derive(Default)]
enum Page {
    #[default]
    Table,
    Callers(Name),
    Notes,
}

#[derive(Default)]
struct Screen {
    frame: Option<Box<Frame>>,
    is_paused: bool,
    has_waits: bool,
    table: usize,
    page: Page,
    cursor: usize,
    /// Once the user has moved the cursor, it stays with its function as the order changes.
    followed: Option<Name>,
    /// The first line that shows.
    scroll: usize,
}

/// How sampling has ended by itself.
pub(super) struct Ending {
    pub have_exited: bool,
    /// The last frame that has anything in it.
    pub last: Option<Box<Frame>>,
}

/// Returns `None` if the user has quit.
pub(super) fn run(
    terminal: Terminal,
    events: &Receiver<Event>,
    has_waits: bool,
) -> anyhow::Result<Option<Ending>> {
    let mut screen = Screen {
        has_waits,
        ..Screen::default()
    };
    let mut earlier: Option<Box<Frame>> = None;
    loop {
        terminal.draw(&screen.lines(terminal.size()))?;
        let signal = match events.recv()? {
            Event::Ended(result) => {
                return Ok(Some(Ending {
                    have_exited: result?,
                    last: earlier
                        .filter(|_| {
                            screen
                                .frame
                                .as_ref()
                                .is_some_and(|it| it.profile.is_empty())
                        })
                        .or(screen.frame),
                }));
            }
            Event::Frame(frame) => {
                earlier = screen
                    .show(frame)
                    .filter(|it| !it.profile.is_empty())
                    .or(earlier);
                continue;
            }
            Event::Signal(signal) => signal,
            Event::Terminal(event) => match event? {
                TerminalEvent::Key(key) => match screen.press(key, terminal.size().1) {
                    Some(signal) => signal,
                    None => continue,
                },
                _ => continue,
            },
        };
        match signal {
            SIGINT => return Ok(None),
            SIGCONT => terminal.resume()?,
            _ => {
                terminal.suspend();
                emulate_default_handler(signal)?;
                terminal.resume()?;
            }
        }
    }
}

fn name_of(function: Function<'_>) -> Name {
    (function.name().into(), function.binary().into())
}

impl Screen {
    /// The functions of the table's rows.
    fn names(&self) -> Vec<Option<Name>> {
        let mut style = Style::default();
        style.rows = MAX_ROWS;
        let table = |it: &Frame| {
            let rows = it.stacks(Table::ALL[self.table]).top_table(&style).rows;
            rows.into_iter().map(|it| it.1.map(name_of)).collect()
        };
        self.frame.as_deref().map(table).unwrap_or_default()
    }

    /// Returns the frame that it replaces.
    fn show(&mut self, frame: Box<Frame>) -> Option<Box<Frame>> {
        if self.is_paused && self.frame.is_some() {
            return None;
        }
        let (old, names) = (self.frame.replace(frame), self.names());
        let is_followed = |it: &Option<Name>| it.is_some() && *it == self.followed;
        // A function that waits in two ways has two rows.
        if !names.get(self.cursor).is_some_and(is_followed) {
            self.cursor = names.iter().position(is_followed).unwrap_or(self.cursor);
        }
        old
    }

    /// Returns the signal that the key stands for, if any.
    fn press(&mut self, key: KeyEvent, height: usize) -> Option<i32> {
        let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
        let page = height.saturating_sub(TOP_LINES + 2).max(1) as isize;
        match key.code {
            KeyCode::Char('c' | '\\' | '4') if is_control => return Some(SIGINT),
            KeyCode::Char('z') if is_control => return Some(SIGTSTP),
            KeyCode::Char('q') => return Some(SIGINT),
            KeyCode::Char(' ') => self.is_paused ^= true,
            KeyCode::Tab | KeyCode::Char('w') if self.has_waits => {
                (self.table, self.cursor, self.followed) =
                    ((self.table + 1) % Table::ALL.len(), 0, None);
                self.open(Page::Table);
            }
            KeyCode::Char('n') => self.open(Page::Notes),
            KeyCode::Enter | KeyCode::Right if matches!(self.page, Page::Table) => {
                self.followed = self.names().get(self.cursor).cloned().flatten();
                self.open(Page::Callers(self.followed.clone()?));
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Enter => {
                self.open(Page::Table)
            }
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-page),
            KeyCode::PageDown => self.step(page),
            KeyCode::Home => self.step(isize::MIN),
            KeyCode::End => self.step(isize::MAX),
            _ => {}
        }
        None
    }

    fn open(&mut self, page: Page) {
        (self.page, self.scroll) = (page, 0);
    }

    fn step(&mut self, lines: isize) {
        if !matches!(self.page, Page::Table) {
            return self.scroll = self.scroll.saturating_add_signed(lines);
        }
        let names = self.names();
        self.cursor = (self.cursor.saturating_add_signed(lines)).min(names.len().saturating_sub(1));
        self.followed = names.get(self.cursor).cloned().flatten();
    }

    fn lines(&mut self, (width, height): (usize, usize)) -> Vec<Line> {
        let line = |look| move |text| Line { text, look };
        let (plain, bold, reverse) = (
            line(Attribute::Reset),
            line(Attribute::Bold),
            line(Attribute::Reverse),
        );
        let Some(frame) = &self.frame else {
            return vec![plain("Sampling. q quits.".into())];
        };
        let (table, notes, mut style) = (Table::ALL[self.table], frame.notes(), Style::default());
        let mut lines: Vec<_> = frame.heading().into_iter().map(plain).collect();
        lines.push(plain(notes.first().map_or(String::new(), |it| {
            format!("Note 1 of {}: {it}", notes.len())
        })));
        lines.push(bold(
            frame.title(table) + if self.is_paused { "  [paused]" } else { "" },
        ));
        (style.width, style.rows) = (Some(width), MAX_ROWS);
        let (stacks, mut room) = (frame.stacks(table), height.saturating_sub(TOP_LINES + 1));
        let body: Vec<_> = match &self.page {
            Page::Table => {
                let top = stacks.top_table(&style);
                lines.extend((!top.rows.is_empty()).then(|| bold(top.heading)));
                room = room.saturating_sub(1).max(1);
                self.cursor = self.cursor.min(top.rows.len().saturating_sub(1));
                self.scroll = self
                    .scroll
                    .clamp((self.cursor + 1).saturating_sub(room), self.cursor);
                let rows = top.rows.into_iter().enumerate();
                rows.map(|(at, it)| {
                    if at == self.cursor {
                        reverse(it.0)
                    } else {
                        plain(it.0)
                    }
                })
                .collect()
            }
            Page::Callers((name, binary)) => {
                let mut text = Vec::new();
                match frame
                    .profile
                    .functions_named(name)
                    .find(|it| it.binary() == binary)
                {
                    Some(function) => drop(stacks.write_callers(function, &style, &mut text)),
                    None => {
                        text = format!("\n{name} has no samples in this interval; Space pauses.")
                            .into()
                    }
                }
                String::from_utf8_lossy(&text)
                    .lines()
                    .map(|it| plain(it.into()))
                    .collect()
            }
            Page::Notes if notes.is_empty() => {
                vec![plain(String::new()), plain("There are no notes.".into())]
            }
            Page::Notes => {
                let wrapped = notes
                    .iter()
                    .map(|it| format!("\n{}", prec_report::wrap(it, 2, width)));
                String::from_iter(wrapped)
                    .lines()
                    .map(|it| plain(it.into()))
                    .collect()
            }
        };
        self.scroll = self.scroll.min(body.len().saturating_sub(room));
        lines.extend(body.into_iter().skip(self.scroll).take(room));
        lines.resize_with(height.saturating_sub(1), || plain(String::new()));
        let first = if matches!(self.page, Page::Table) {
            "Enter callers"
        } else {
            "Esc back"
        };
        let waits = if self.has_waits {
            "  Tab running/waiting/idle"
        } else {
            ""
        };
        lines.push(reverse(format!(
            " {first}{waits}  Space pause  n notes  q quit"
        )));
        lines
    }
}
