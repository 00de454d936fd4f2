// scripts/compatible appends this to a copy of prec's main.rs, in place of its `main`, to question its parser.
// With an argument, it prints command lines that try every flag. Without, it copies those that parse from stdin
// to stdout, each followed by a tab and what it means. Words are separated by spaces.

/// Each flag is tried with its listed values, and with these for the parsers that list none.
const VALUES: &str = "1 0 8 22 100 999 65528 2147483647 4294967295 9223372036854775807 0.5 .5 2. 1e3 \
    1,2 0-1 0,2-5 200ms 10s 5m 5min 1h 4096B 64K 64k 8M 8m 1G max 5% 10%-20% 10%/2 1.5,2.5 1.5, ,2.5 \
    dwarf dwarf,8 dwarf,4093 dwarf,65528 fp none no - a/b.c a,b cycles:u";

fn main() {
    let mut root = <Cli as clap::CommandFactory>::command();
    root.build();
    if std::env::args().len() > 1 {
        return print_lines("prec", &root);
    }
    for line in std::io::stdin().lines().map(Result::unwrap) {
        match root.try_get_matches_from_mut(line.split(' ')) {
            Ok(matches) => println!("{line}\t{}", meaning(&root, &matches).join(" ")),
            Err(error) if !error.use_stderr() => println!("{line}\thelp"),
            Err(_) => {}
        }
    }
}

/// The values that each flag ended up with, under each of its names, and the positional ones in order.
fn meaning(command: &clap::Command, matches: &clap::ArgMatches) -> Vec<String> {
    if let Some((name, matches)) = matches.subcommand() {
        return meaning(command.find_subcommand(name).unwrap(), matches);
    }
    let mut words = Vec::new();
    for arg in command.get_arguments() {
        let values = matches.try_get_raw(arg.get_id().as_str()).ok().flatten();
        for (position, value) in values.into_iter().flatten().enumerate() {
            let names = if arg.is_positional() {
                vec![position.to_string()]
            } else {
                spellings(arg)
            };
            words.extend(
                names
                    .iter()
                    .map(|name| format!("{name}={}", value.display())),
            );
        }
    }
    words
}

fn spellings(arg: &clap::Arg) -> Vec<String> {
    let longs = arg
        .get_long()
        .into_iter()
        .chain(arg.get_all_aliases().unwrap_or_default());
    let shorts = arg
        .get_short()
        .into_iter()
        .chain(arg.get_all_short_aliases().unwrap_or_default());
    longs
        .map(|it| format!("--{it}"))
        .chain(shorts.map(|it| format!("-{it}")))
        .collect()
}

/// The ways to give one argument. Many do not parse, which does no harm.
fn forms(arg: &clap::Arg) -> Vec<String> {
    let listed = arg.get_possible_values();
    let values = listed
        .iter()
        .flat_map(|it| it.get_name_and_aliases())
        .chain(VALUES.split_whitespace());
    if arg.is_positional() {
        return values
            .flat_map(|it| [it.to_owned(), format!("-- {it} -x"), format!("{it} -a")])
            .collect();
    }
    let mut forms = spellings(arg);
    for value in values.take(if arg.get_action().takes_values() {
        usize::MAX
    } else {
        1
    }) {
        for name in spellings(arg) {
            forms.extend([format!("{name} {value}"), format!("{name}={value}")]);
        }
    }
    forms
}

fn print_lines(prefix: &str, command: &clap::Command) {
    for subcommand in command.get_subcommands() {
        for name in std::iter::once(subcommand.get_name()).chain(subcommand.get_all_aliases()) {
            print_lines(&format!("{prefix} {name}"), subcommand);
        }
    }
    let mut lenient = command.clone().mut_args(|arg| arg.required(false));
    let mut parses = |form: &String| {
        lenient
            .try_get_matches_from_mut(format!("prec {form}").split(' '))
            .is_ok()
    };
    let examples: Vec<_> = command
        .get_arguments()
        .filter_map(|arg| Some((arg, forms(arg).into_iter().find(&mut parses)?)))
        .collect();
    let print = |given: &[(&clap::Arg, &String)]| {
        let is_missing =
            |arg: &clap::Arg| arg.is_required_set() && given.iter().all(|it| it.0 != arg);
        let required = examples
            .iter()
            .filter(|it| is_missing(it.0))
            .map(|it| &it.1);
        let words: String = required
            .chain(given.iter().map(|it| it.1))
            .map(|it| format!(" {it}"))
            .collect();
        println!("{prefix}{words}");
    };
    print(&[]);
    for arg in command.get_arguments() {
        forms(arg).iter().for_each(|form| print(&[(arg, form)]));
    }
    // Pairs show a new conflict, and a flag that may no longer be repeated.
    for (first, first_form) in &examples {
        examples
            .iter()
            .for_each(|(second, form)| print(&[(first, first_form), (second, form)]));
    }
}
