//! Sets of CPUs, in perf's four encodings.

use crate::Malformed;
use crate::bytes::{Cursor, Sink};

const LIST: u16 = 0;
const MASK: u16 = 1;
const RANGE: u16 = 2;

/// The CPUs that an event was opened on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuMap {
    /// The event follows its task to any CPU.
    pub any: bool,
    /// The CPU numbers.
    pub cpus: Vec<u32>,
}

impl CpuMap {
    pub(crate) fn parse(body: &mut Cursor<'_>) -> Option<Self> {
        let mut map = Self::default();
        match body.u16()? {
            LIST => {
                for _ in 0..body.u16()? {
                    match body.u16()? {
                        u16::MAX => map.any = true,
                        cpu => map.cpus.push(cpu.into()),
                    }
                }
            }
            MASK => map.cpus = parse_mask(body)?,
            RANGE => {
                map.any = body.take(2)?[0] != 0;
                map.cpus = (body.u16()?.into()..=body.u16()?.into()).collect();
            }
            _ => return None,
        }
        Some(map)
    }

    /// Writes a list: perf 5.10 silently misreads ranges and 32-bit masks.
    pub(crate) fn write(&self, sink: &mut Sink<'_>) -> Result<(), Malformed> {
        let small = |number: u64| {
            let small = u16::try_from(number).ok().filter(|&it| it != u16::MAX);
            small.ok_or(Malformed::Invalid("a CPU map holds numbers up to 65534"))
        };
        sink.u16(LIST);
        sink.u16(small(self.cpus.len() as u64 + u64::from(self.any))?);
        if self.any {
            sink.u16(u16::MAX);
        }
        for &cpu in &self.cpus {
            sink.u16(small(cpu.into())?);
        }
        Ok(())
    }
}

fn parse_mask(body: &mut Cursor<'_>) -> Option<Vec<u32>> {
    let (count, word_size) = (body.u16()?, body.u16()?);
    let words = match word_size {
        4 => body.list(count, |body| body.u32().map(u64::from))?,
        // The padding once aligned the words within a struct that is itself unaligned.
        8 => body.u32().and_then(|_| body.list(count, Cursor::u64))?,
        _ => return None,
    };
    let bits = u32::from(word_size) * 8;
    let is_set = |cpu: &u32| words[(cpu / bits) as usize] >> (cpu % bits) & 1 != 0;
    Some((0..u32::from(count) * bits).filter(is_set).collect())
}
