//! The terminal while `prec top` has it, and its way back.

use std::io::{self, Write};
use std::sync::mpsc::SyncSender;

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{execute, queue};

use super::Event;

/// It is restored when this is dropped, and before a panic's message.
pub struct Terminal(());

pub struct Line {
    pub text: String,
    pub look: Attribute,
}

impl Terminal {
    /// Keys and changes of size go to `events`.
    pub fn enter(events: SyncSender<Event>) -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let (terminal, report) = (Self(()), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |info| {
            leave();
            report(info);
            // No other thread may draw again.
            std::process::exit(101);
        }));
        terminal.resume()?;
        let read = move || {
            while events
                .send(Event::Terminal(crossterm::event::read()))
                .is_ok()
            {}
        };
        std::thread::Builder::new()
            .name("prec-keys".into())
            .spawn(read)?;
        Ok(terminal)
    }

    /// For a stop, after which the shell has the terminal.
    pub fn suspend(&self) {
        leave();
    }

    pub fn resume(&self) -> io::Result<()> {
        terminal::disable_raw_mode().and_then(|()| terminal::enable_raw_mode())?;
        execute!(io::stdout(), EnterAlternateScreen, Hide, DisableLineWrap)
    }

    /// Its columns and rows.
    pub fn size(&self) -> (usize, usize) {
        let size = terminal::size().ok().filter(|it| it.0 > 0 && it.1 > 0);
        size.map_or((80, 24), |it| (it.0.into(), it.1.into()))
    }

    pub fn draw(&self, lines: &[Line]) -> io::Result<()> {
        let (mut bytes, (columns, rows)) = (Vec::new(), self.size());
        for (row, line) in (0..).zip(lines).take(rows) {
            let padded = format!("{:columns$}", line.text);
            let text: String = padded.chars().take(columns).collect();
            queue!(
                bytes,
                MoveTo(0, row),
                SetAttribute(line.look),
                Print(text),
                SetAttribute(Attribute::Reset)
            )?;
        }
        if lines.len() < rows {
            queue!(
                bytes,
                MoveTo(0, lines.len() as u16),
                Clear(ClearType::FromCursorDown)
            )?;
        }
        io::stdout()
            .write_all(&bytes)
            .and_then(|()| io::stdout().flush())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        leave();
    }
}

/// A terminal that has hung up needs nothing.
fn leave() {
    let _ = execute!(
        io::stdout(),
        SetAttribute(Attribute::Reset),
        EnableLineWrap,
        Show,
        LeaveAlternateScreen
    );
    let _ = terminal::disable_raw_mode();
}
