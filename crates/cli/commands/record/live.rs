//! The running system, as the pipeline asks for it.

use std::sync::Mutex;

use prec_format::Codec;
use prec_pipeline::Live;
use prec_record::StackReader;
use prec_record::describe::Describer;

pub struct System {
    codec: Codec,
    stacks: Mutex<StackReader>,
}

impl System {
    pub fn new(codec: Codec) -> Self {
        Self {
            codec,
            stacks: Mutex::default(),
        }
    }
}

impl Live for System {
    fn now(&self) -> u64 {
        prec_record::now()
    }

    fn read(&self, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        prec_record::read_memory(tid, address, buffer)
    }

    fn read_stack(&self, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        // Few threads are watched, so each can stand for its process.
        self.stacks
            .lock()
            .map_or(0, |mut stacks| stacks.read(tid, tid, address, buffer))
    }

    fn describe(&self, pid: i32, time: u64, records: &mut Vec<u8>) {
        // A process that is gone has nothing to tell, and its stacks are counted as cut.
        let _ = Describer::new(&self.codec, time, records).process(pid as u32);
    }
}
