//! Functions that only pass their time on.

use prec_testkit::{Need, Run, Scratch, require};

use crate::prec;

#[test]
fn the_users_are_in_the_table_and_the_tree_and_start_up_code_is_in_no_table() {
    require!(Need::Recording, Need::Tool("gcc"));
    for link in ["-pie", "-static"] {
        let dir = Scratch::new();
        let flags = ["-O2", "-fno-optimize-sibling-calls", link];
        let program = dir.compile("gcc", "report/chain.c", &flags);
        let mut record = dir.command(env!("CARGO_BIN_EXE_prec"));
        record
            .args(["record", "-q", "--"])
            .arg(program)
            .run()
            .success();
        // A sample before `main` or in `exit` would give the start-up code a second callee.
        let text = prec(&dir, "report --time 25%-75%").success().stdout;
        let (_, rest) = text.split_once("by total").unwrap();
        let (table, tree) = rest.split_once("Call tree").unwrap();
        let has = |part: &str, name| part.split_whitespace().any(|it| it == name);
        for name in "main a b c d e f g h clone spin".split(' ') {
            assert!(has(table, name) && has(tree, name), "{name} in\n{text}");
        }
        assert!(!table.contains("__libc_start_"), "{text}");
        let is_start = |line: &str| has(line, "_start") && has(line, "chain");
        assert!(
            !table.lines().any(is_start) && has(tree, "_start"),
            "{text}"
        );
    }
}
