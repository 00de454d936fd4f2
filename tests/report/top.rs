//! `prec top`, into a pipe and on a terminal.

use std::fs;

use prec_testkit::{Need, Run, Running, Scratch, require, wait_until};

use crate::{PREC, build_shop, prec, words_of};

fn start_shop(dir: &Scratch) -> Running {
    build_shop(dir, "-DNAP=2000");
    dir.command(dir.join("shop")).args(["1000000", "0"]).start()
}

#[test]
fn a_pipe_gets_plain_tables_of_what_runs_and_waits() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let shop = start_shop(&dir);
    for target in [format!("-p {}", shop.pid()), "-a --comm shop".into()] {
        let text = prec(&dir, &format!("top {target} --off-cpu -d 0.4 --frames 2"))
            .success()
            .stdout;
        assert!(
            !text.contains('\x1b') && text.matches("Lost: nothing").count() == 2,
            "{text}"
        );
        for frame in text.split("Lost: ").skip(1) {
            let first = frame
                .lines()
                .skip_while(|it| !it.contains(" Self "))
                .nth(1)
                .unwrap();
            assert!(
                first.contains(" parse ") && words_of(frame, " nap ").contains(&"sleep"),
                "{text}"
            );
        }
    }
    let script = format!(
        "set -o pipefail; \"$0\" top -d 0.1 -p {} | head -1",
        shop.pid()
    );
    dir.command("bash")
        .args(["-c", &script, PREC])
        .run()
        .success();

    let top = dir
        .command(PREC)
        .args(["top", "-d", "0.1", "-p", &shop.pid().to_string()])
        .start();
    top.wait_for("parse");
    drop(shop);
    top.wait().success().says("the target has exited");
}

/// A terminal with a shell in it.
struct Tmux<'a>(&'a Scratch);

impl Tmux<'_> {
    fn run(&self, arguments: &[&str]) -> String {
        let mut tmux = self.0.command("tmux");
        tmux.args(["-S", "socket", "-f", "/dev/null"])
            .args(arguments)
            .run()
            .stdout
    }

    #[track_caller]
    fn press(&self, keys: &[&str], shown: &str) {
        self.run(&[&["send-keys"], keys].concat());
        wait_until(&format!("the screen has {shown:?}"), || {
            self.run(&["capture-pane", "-p"]).contains(shown)
        });
    }

    #[track_caller]
    fn assert_restored(&self, modes: &str) {
        wait_until("the screen is the shell's", || {
            self.run(&["display", "-p", "#{alternate_on}#{cursor_flag}#{wrap_flag}"]) == "011\n"
        });
        wait_until("the modes are as before", || {
            fs::read_to_string(self.0.join("modes")).is_ok_and(|it| it == modes)
        });
        fs::remove_file(self.0.join("modes")).unwrap();
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[test]
fn the_screen_shows_callers_and_gives_the_terminal_back_on_any_exit() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Tool("tmux"));
    let dir = Scratch::new();
    let (shop, tmux) = (start_shop(&dir), Tmux(&dir));
    // Unlike bash, this shell leaves the modes as a program has left them.
    tmux.run(&["new-session", "-d", "-x", "110", "-y", "24", "dash"]);
    tmux.press(&["stty -g > before; echo $((6 * 7))", "Enter"], "42");
    let modes = fs::read_to_string(dir.join("before")).unwrap();
    dir.write(
        "top",
        format!(
            "echo $$ > pid; exec {PREC} top --off-cpu -d 0.2 -p {}",
            shop.pid()
        ),
    );
    let start = || tmux.press(&["clear; sh top; stty -g > modes", "Enter"], " parse ");

    start();
    tmux.press(&["Enter"], " serve\n");
    tmux.press(&["Tab"], " sleep ");
    tmux.press(&["Space"], "[paused]");
    tmux.run(&["send-keys", "C-z"]);
    tmux.assert_restored(&modes);
    tmux.press(&["fg; stty -g > modes", "Enter"], "[paused]");
    tmux.run(&["send-keys", "q"]);
    tmux.assert_restored(&modes);

    start();
    tmux.run(&["send-keys", "C-c"]);
    tmux.assert_restored(&modes);
    for signal in ["TERM", "HUP", "USR1", "PROF", "RTMIN"] {
        start();
        dir.command("sh")
            .args(["-c", &format!("kill -{signal} $(cat pid)")])
            .run()
            .success();
        tmux.assert_restored(&modes);
    }
    start();
    drop(shop);
    tmux.assert_restored(&modes);
    tmux.press(&[], "Waiting: ");
}
