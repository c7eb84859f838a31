//! Each command is killed, or finds its disk full, at each of its calls that change a file.

use super::Desk;

const CALLS: [&str; 9] = [
    "pwrite64",
    "ftruncate",
    "fallocate",
    "fdatasync",
    "fsync",
    "fchmod",
    "fchown",
    "rename",
    "renameat2",
];

/// `before` and `after` are those who can open the disk. `is_over` tells that nothing was left to do.
fn interrupt(command: &str, [before, after]: [&str; 2], is_over: &str) {
    let (desk, mut count) = (Desk::new(), 0);
    desk.sh("truncate -s 100K raw; cryptvmm disk create first --from raw --to $A --to $B");
    let command = format!("cryptvmm disk {command}");
    for (call, fault) in CALLS
        .iter()
        .flat_map(|call| [(call, "signal=KILL"), (call, "error=ENOSPC")])
    {
        for nth in 1.. {
            assert!(nth < 50, "{call}");
            let strace =
                format!("strace -f -o trace -e trace={call} -e inject={call}:{fault}:when={nth}+");
            let (is_whole, _) = desk.outcome(&format!(
                "rm -f disk new; cp first disk; {strace} {command}"
            ));
            if is_whole && !desk.outcome("grep INJECTED trace").0 {
                break;
            }
            let (place, now) = (format!("{call} {nth}, {fault}"), desk.openers());
            assert!(now == before || now == after, "{place}: {now}");
            let (is_done, said) = desk.outcome(&command);
            assert!(
                is_done || now == after && said.contains(is_over),
                "{place}: {said}"
            );
            assert_eq!(desk.openers(), after, "{place}");
            desk.sh("test ! -e disk.partial -a ! -e new.partial; [ ! -e new ] || cmp raw new || cryptvmm disk export new --identity a --out - | cmp - raw");
            count += 1;
        }
    }
    assert!(count >= 4, "{count}");
}

#[test]
fn add_key() {
    interrupt("add-key disk --to $C --identity a", ["ab", "abc"], "\0");
}

#[test]
fn remove_key() {
    interrupt(
        "remove-key disk --to $B --identity a",
        ["ab", "a"],
        "none of its recipients",
    );
}

#[test]
fn rekey() {
    interrupt("rekey disk --identity a", ["ab"; 2], "\0");
}

#[test]
fn grow() {
    interrupt("grow disk --size 2M", ["ab"; 2], "\0");
}

#[test]
fn export() {
    interrupt(
        "export disk --identity a --out new",
        ["ab"; 2],
        "new exists",
    );
}

#[test]
fn create() {
    interrupt("create new --from raw --to $A", ["ab"; 2], "new exists");
}
