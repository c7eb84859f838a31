//! Compiles the specification's seccomp profile into a filter for the guest's kernel.
//!
//! The first rule that matches decides. The kernel remembers the calls that a filter always allows,
//! so a plain list of rules is quick enough.

use std::str::FromStr;

use container_protocol::Instruction;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET,
};
use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg as Condition,
    LinuxSeccompOperator as Operator,
};

use crate::error::{Result, refuse};

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: [u32; 6] = [16, 24, 32, 40, 48, 56];
/// The kernel's `BPF_MAXINSNS`.
const LONGEST: usize = 4096;
/// The instructions that test one condition.
const CONDITION: u8 = 7;
const NO_SUCH_CALL: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
/// Calls of the x32 ABI have this bit. The guest's kernel has that ABI turned off.
const X32: u32 = 0x4000_0000;

type Numbering = fn(&str) -> Option<i32>;
const X86_64: Numbering = |name| Some(syscalls::x86_64::Sysno::from_str(name).ok()?.id());
const X86: Numbering = |name| Some(syscalls::x86::Sysno::from_str(name).ok()?.id());

fn statement(code: u32, value: u32) -> Instruction {
    let [low, high, ..] = code.to_le_bytes();
    (u16::from_le_bytes([low, high]), 0, 0, value)
}

fn load(offset: u32) -> Instruction {
    statement(BPF_LD | BPF_ABS, offset)
}

/// Skips `if_so` instructions or `if_not`.
fn jump(test: u32, value: u32, if_so: u8, if_not: u8) -> Instruction {
    (statement(BPF_JMP | test, value).0, if_so, if_not, value)
}

pub(super) fn compile(profile: &LinuxSeccomp) -> Result<Vec<Instruction>> {
    let listed = profile.architectures().as_deref().unwrap_or_default();
    let mut filter = vec![load(ARCH)];
    for (arch, numbering) in [(Arch::ScmpArchX86_64, X86_64), (Arch::ScmpArchX86, X86)] {
        if arch == Arch::ScmpArchX86_64 || listed.contains(&arch) {
            let rules = rules(profile, numbering)?;
            let len = u32::try_from(rules.len()).unwrap_or(u32::MAX);
            filter.push(jump(BPF_JEQ, arch as u32, 1, 0));
            filter.push(statement(BPF_JMP | BPF_JA, len));
            filter.extend(rules);
        }
    }
    filter.push(statement(BPF_RET, libc::SECCOMP_RET_KILL_THREAD));
    if filter.len() > LONGEST {
        return refuse("linux.seccomp has more rules than a filter can hold");
    }
    Ok(filter)
}

fn verdict(action: Action, errno: Option<u32>) -> Result<Instruction> {
    let errno = errno.unwrap_or(libc::EPERM.cast_unsigned()) & libc::SECCOMP_RET_DATA;
    let value = match action {
        Action::ScmpActKill | Action::ScmpActKillThread => libc::SECCOMP_RET_KILL_THREAD,
        Action::ScmpActKillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        Action::ScmpActTrap => libc::SECCOMP_RET_TRAP,
        Action::ScmpActErrno => libc::SECCOMP_RET_ERRNO | errno,
        Action::ScmpActTrace => libc::SECCOMP_RET_TRACE | errno,
        Action::ScmpActLog => libc::SECCOMP_RET_LOG,
        Action::ScmpActAllow => libc::SECCOMP_RET_ALLOW,
        Action::ScmpActNotify => {
            return refuse("linux.seccomp: a VM cannot notify a listener on the host");
        }
    };
    Ok(statement(BPF_RET, value))
}

/// The part of the filter for one architecture. A name that it lacks is passed over.
fn rules(profile: &LinuxSeccomp, number_of: Numbering) -> Result<Vec<Instruction>> {
    let otherwise = verdict(profile.default_action(), profile.default_errno_ret())?;
    let (mut rules, mut newest) = (vec![load(NUMBER)], 0);
    for rule in profile.syscalls().iter().flatten() {
        let verdict = verdict(rule.action(), rule.errno_ret())?;
        let conditions = rule.args().as_deref().unwrap_or_default();
        let bodies = alternatives(conditions).map(|all| body(all, verdict));
        let bodies = bodies.collect::<Result<Vec<_>>>()?;
        for number in rule.names().iter().filter_map(|name| number_of(name)) {
            newest = newest.max(number.cast_unsigned());
            // As in libseccomp, a rule that repeats the default hides no later one.
            for body in bodies.iter().filter(|_| verdict != otherwise) {
                let len = u8::try_from(body.len()).expect("a call has six arguments");
                rules.push(jump(BPF_JEQ, number.cast_unsigned(), 0, len));
                rules.extend(body);
            }
        }
    }
    // As runc does, so that a C library falls back from a call that is newer than the profile.
    let unknown = match profile.default_action() {
        Action::ScmpActErrno => newest,
        _ => X32 - 1,
    };
    let no_such_call = statement(BPF_RET, NO_SUCH_CALL);
    rules.extend([jump(BPF_JGT, unknown, 0, 1), no_such_call, otherwise]);
    Ok(rules)
}

/// All of a rule's conditions must hold, unless two are on one argument: then any may.
fn alternatives(conditions: &[Condition]) -> impl Iterator<Item = &[Condition]> {
    let uses = |index| conditions.iter().filter(|it| it.index() == index).count();
    let repeats = conditions.iter().any(|it| uses(it.index()) > 1);
    let each = conditions.chunks(1).filter(move |_| repeats);
    each.chain((!repeats).then_some(conditions))
}

/// Gives the `verdict` if all `conditions` hold. Otherwise it ends with the call's number loaded.
fn body(conditions: &[Condition], verdict: Instruction) -> Result<Vec<Instruction>> {
    let mut body = vec![verdict];
    let mut to_the_end = 1;
    for condition in conditions {
        let Some(&offset) = ARGUMENTS.get(condition.index()) else {
            return refuse("linux.seccomp: an argument's index is above 5");
        };
        body.splice(..0, test(condition, offset, to_the_end));
        to_the_end += CONDITION;
    }
    body.extend((!conditions.is_empty()).then(|| load(NUMBER)));
    Ok(body)
}

/// Compares 64 bits, in halves. If the condition fails, `skip` more instructions are skipped.
fn test(condition: &Condition, offset: u32, skip: u8) -> [Instruction; CONDITION as usize] {
    let (comparison, is_negated) = match condition.op() {
        Operator::ScmpCmpEq | Operator::ScmpCmpMaskedEq => (BPF_JEQ, false),
        Operator::ScmpCmpNe => (BPF_JEQ, true),
        Operator::ScmpCmpGt => (BPF_JGT, false),
        Operator::ScmpCmpLe => (BPF_JGT, true),
        Operator::ScmpCmpGe => (BPF_JGE, false),
        Operator::ScmpCmpLt => (BPF_JGE, true),
    };
    let (mask, value) = match condition.op() {
        Operator::ScmpCmpMaskedEq => (condition.value(), condition.value_two().unwrap_or(0)),
        _ => (u64::MAX, condition.value()),
    };
    #[expect(clippy::cast_possible_truncation, reason = "each half is wanted")]
    let halves = |number: u64| ((number >> 32) as u32, number as u32);
    let ((high_mask, low_mask), (high, low)) = (halves(mask), halves(value & mask));
    let (yes, no) = if is_negated { (skip, 0) } else { (0, skip) };
    let if_above = if comparison == BPF_JEQ { no } else { yes };
    [
        load(offset + 4),
        statement(BPF_ALU | BPF_AND, high_mask),
        jump(BPF_JGT, high, if_above + 4, 0),
        jump(BPF_JEQ, high, 0, no + 3),
        load(offset),
        statement(BPF_ALU | BPF_AND, low_mask),
        jump(comparison, low, yes, no),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// What the kernel would make of a call.
    fn run(filter: &[Instruction], arch: Arch, number: u32, arguments: [u64; 6]) -> u32 {
        let mut data = [number, arch as u32, 0, 0].map(u32::to_le_bytes).concat();
        data.extend(arguments.iter().flat_map(|it| it.to_le_bytes()));
        let (mut at, mut loaded) = (0, 0);
        loop {
            let (code, if_so, if_not, value) = filter[at];
            let branch = |holds| usize::from(if holds { if_so } else { if_not });
            at += 1;
            match code {
                0x20 => loaded = u32::from_le_bytes(*data[value as usize..].first_chunk().unwrap()),
                0x54 => loaded &= value,
                0x05 => at += value as usize,
                0x15 => at += branch(loaded == value),
                0x25 => at += branch(loaded > value),
                0x35 => at += branch(loaded >= value),
                0x06 => return value,
                other => panic!("{other:#x}"),
            }
        }
    }

    fn filter_of(rules: &Value) -> Result<Vec<Instruction>> {
        let arches = ["SCMP_ARCH_X86"];
        let profile =
            json!({"defaultAction": "SCMP_ACT_ERRNO", "architectures": arches, "syscalls": rules});
        compile(&serde_json::from_value(profile).unwrap())
    }

    #[test]
    fn a_call_is_allowed_exactly_when_its_conditions_hold() {
        type Holds = fn(u64, u64, u64) -> bool;
        let operators: [(&str, Holds); 7] = [
            ("EQ", |given, value, _| given == value),
            ("NE", |given, value, _| given != value),
            ("GT", |given, value, _| given > value),
            ("GE", |given, value, _| given >= value),
            ("LT", |given, value, _| given < value),
            ("LE", |given, value, _| given <= value),
            ("MASKED_EQ", |given, mask, two| given & mask == two & mask),
        ];
        let (mut rng, mut allowed) = (fastrand::Rng::with_seed(23), 0);
        let number = |rng: &mut fastrand::Rng| rng.u64(..3) << 32 | rng.u64(..3);
        for _ in 0..3000 {
            let arguments = [(); 6].map(|()| number(&mut rng));
            let (mut conditions, mut indexes, mut holds) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..rng.u8(..4) {
                let (index, (name, test)) = (rng.usize(..6), rng.choice(operators).unwrap());
                let (value, two) = (number(&mut rng), number(&mut rng));
                let op = format!("SCMP_CMP_{name}");
                conditions.push(json!({"index": index, "value": value, "valueTwo": two, "op": op}));
                holds.push(test(arguments[index], value, two));
                indexes.push(index);
            }
            let repeats = (1..indexes.len()).any(|at| indexes[..at].contains(&indexes[at]));
            let expected = match repeats {
                true => holds.contains(&true),
                false => !holds.contains(&false),
            };
            let rules = json!([
                {"names": ["read", "of_another_cpu"], "action": "SCMP_ACT_ALLOW", "args": conditions},
                {"names": ["read", "close"], "action": "SCMP_ACT_ERRNO", "errnoRet": 7},
            ]);
            let filter = filter_of(&rules).unwrap();
            let verdict = if expected { 0x7fff_0000 } else { 0x5_0007 };
            assert_eq!(run(&filter, Arch::ScmpArchX86_64, 0, arguments), verdict);
            assert_eq!(run(&filter, Arch::ScmpArchX86, 3, arguments), verdict);
            allowed += usize::from(expected);
        }
        assert!((1000..2500).contains(&allowed), "{allowed}");
    }

    #[test]
    fn other_calls_get_the_default_and_newer_ones_do_not_exist() {
        let filter = filter_of(&json!([{"names": ["close"], "action": "SCMP_ACT_ALLOW"}])).unwrap();
        let verdicts = [2, 3, 4, X32 + 3].map(|it| run(&filter, Arch::ScmpArchX86_64, it, [0; 6]));
        assert_eq!(verdicts, [0x5_0001, 0x7fff_0000, 0x5_0026, 0x5_0026]);
        assert_eq!(run(&filter, Arch::ScmpArchArm, 3, [0; 6]), 0);
        let seventh = json!([{"index": 6, "value": 0, "op": "SCMP_CMP_EQ"}]);
        for rule in [
            json!({"names": ["read"], "action": "SCMP_ACT_NOTIFY"}),
            json!({"names": ["read"], "action": "SCMP_ACT_ALLOW", "args": seventh}),
            json!({"names": vec!["read"; LONGEST], "action": "SCMP_ACT_ALLOW"}),
        ] {
            assert!(filter_of(&json!([rule])).is_err());
        }
    }
}
