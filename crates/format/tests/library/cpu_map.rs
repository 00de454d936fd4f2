//! CPU maps, byte for byte.

use crate::*;

fn parse(order: ByteOrder, bytes: &[u8]) -> CpuMap {
    match decode(&Codec::new(order, &[]), bytes) {
        Record::CpuMap(map) => map,
        other => panic!("not a CPU map: {other:?}"),
    }
}

fn parse_body(body: &[u8]) -> CpuMap {
    parse(ByteOrder::Little, &record(RecordKind::CPU_MAP, body))
}

fn cpus(cpus: impl IntoIterator<Item = u32>) -> CpuMap {
    CpuMap {
        any: false,
        cpus: cpus.into_iter().collect(),
    }
}

#[test]
fn a_list_is_written() {
    let map = Record::CpuMap(cpus([0, 2, 4095]));
    let [little, big] = ORDERS.map(|order| encode(&Codec::new(order, &[]), &map));
    assert_eq!(
        little,
        b"J\0\0\0\0\0\x18\0\0\0\x03\0\0\0\x02\0\xff\x0f\0\0\0\0\0\0"
    );
    assert_eq!(
        big,
        b"\0\0\0J\0\0\0\x18\0\0\0\x03\0\0\0\x02\x0f\xff\0\0\0\0\0\0"
    );
    assert_eq!(parse(ByteOrder::Big, &big), cpus([0, 2, 4095]));
}

#[test]
fn lists_and_ranges_can_mean_any_cpu() {
    let any = |map| CpuMap { any: true, ..map };
    assert_eq!(parse_body(b"\0\0\x01\0\xff\xff\0\0"), any(cpus([])));
    assert_eq!(parse_body(b"\x02\0\x01\0\x02\0\x05\0"), any(cpus(2..=5)));
    assert_eq!(parse_body(b"\x02\0\0\0\0\0\xff\x0f"), cpus(0..4096));
}

#[test]
fn mask_words_start_at_offset_14_or_18() {
    let narrow = b"\x01\0\x02\0\x04\0\x05\0\0\x80\x02\0\0\0\0\0";
    assert_eq!(parse_body(narrow), cpus([0, 2, 31, 33]));
    // The padding is not always zero.
    let wide = b"\x01\0\x01\0\x08\0\xff\xff\xff\xff\x05\0\0\x80\x02\0\0\0\0\0\0\0\0\0";
    assert_eq!(parse_body(wide), cpus([0, 2, 31, 33]));

    let narrow = b"\0\0\0J\0\0\0\x18\0\x01\0\x02\0\x04\x80\0\0\x05\0\0\0\x02\0\0";
    assert_eq!(parse(ByteOrder::Big, narrow), cpus([0, 2, 31, 33]));
    let wide = b"\0\0\0J\0\0\0\x20\0\x01\0\x01\0\x08\0\0\0\0\0\0\0\x02\x80\0\0\x05\0\0\0\0\0\0";
    assert_eq!(parse(ByteOrder::Big, wide), cpus([0, 2, 31, 33]));
}

#[test]
fn four_thousand_cpus_fit_every_form() {
    let sparse = cpus((0..4096).filter(|cpu| cpu % 8 == 7));
    for start in [&b"\x01\0\x80\0\x04\0"[..], b"\x01\0\x40\0\x08\0\0\0\0\0"] {
        assert_eq!(parse_body(&[start, &[0x80; 512]].concat()), sparse);
    }
    let bytes = encode(
        &Codec::new(ByteOrder::Little, &[]),
        &Record::CpuMap(cpus(0..4096)),
    );
    assert_eq!(bytes.len(), 8208);
    assert_eq!(parse(ByteOrder::Little, &bytes), cpus(0..4096));
}

#[test]
fn a_cpu_number_that_does_not_fit_is_refused() {
    let mut out = vec![7];
    let codec = Codec::new(ByteOrder::Little, &[]);
    assert!(
        codec
            .encode(&Record::CpuMap(cpus([65535])), &mut out)
            .is_err()
    );
    assert_eq!(out, [7]);
}
