//! Help, completions and manual pages.

use prec_testkit::{Run, Scratch};

use crate::prec;

#[test]
fn help_completions_and_manual_know_the_same_flags() {
    let dir = Scratch::new();
    let help = prec(&dir, "report --help").success().stdout;
    assert!(help.contains("Examples:\n  prec report "), "{help}");
    prec(&dir, "man --dir man").success();
    let page = std::fs::read_to_string(dir.join("man/prec-report.1"))
        .unwrap()
        .replace("\\-", "-");
    let scripts = ["bash", "zsh", "fish"]
        .map(|shell| prec(&dir, &format!("completions {shell}")).success().stdout);
    for flag in ["percent-limit", "symfs", "view"] {
        assert!(
            scripts
                .iter()
                .chain([&help, &page])
                .all(|text| text.contains(flag)),
            "{flag}"
        );
    }
    assert!(prec(&dir, "man").success().stdout.contains(".TH prec 1"));

    dir.write("prec.bash", &scripts[0]);
    let complete = ". ./prec.bash; COMP_WORDS=(prec report --view wa); COMP_CWORD=3; _prec prec wa --view; echo ${COMPREPLY[@]}";
    assert_eq!(
        dir.command("bash")
            .args(["-c", complete])
            .run()
            .success()
            .stdout,
        "wall waits wakers\n"
    );
}
