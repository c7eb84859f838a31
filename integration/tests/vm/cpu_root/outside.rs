//! Lets a test in the lab ask what its CPUs' debug registers hold, and whether that is in RAM.
//! The emulator tells, so the master itself enters the lab only for a control.

use std::fs;
use std::path::Path;

use aho_corasick::AhoCorasick;
use integration::{exec::compile, observe_in_lab, role};
use lab::{KeyModule, Lab};

const REGISTERS: &str = "registers";
const RAM: &str = "ram";
const MASTER: &str = "master";
const ANSWER: &str = "answer";

/// Has `lab` load the module, and puts `key_user` and both builds in its folder.
pub fn equip(lab: &mut Lab) {
    lab.key_module = true;
    let module = KeyModule::for_lab(&lab.linux).unwrap();
    fs::copy(module.file(), lab.folder.join("real.ko")).unwrap();
    fs::copy(module.file_with_known_master(), lab.folder.join("test.ko")).unwrap();
    compile(&lab.folder, "key_user", &[]);
}

/// Runs `body` in a lab with that equipment.
pub fn in_watched_lab(configure: impl FnOnce(&mut Lab), body: impl FnOnce()) {
    if role().is_some() {
        return body();
    }
    let private = tempfile::tempdir().unwrap();
    let monitor = private.path().join("monitor");
    let prepare = |lab: &mut Lab| {
        (lab.monitor, lab.memory_mib) = (Some(monitor.clone()), 512);
        configure(lab);
        equip(lab);
    };
    let mut masters = Vec::new();
    observe_in_lab(prepare, |question, ram, folder| {
        let cpus = lab::debug_registers(&monitor).unwrap();
        let names: String = cpus.iter().map(|cpu| name(cpu, &mut masters)).collect();
        let answer = match question {
            REGISTERS => names,
            RAM => words_in(ram, &masters).to_string(),
            MASTER => format!("{:016x?}", cpus[0]),
            file => words_in(&folder.join(file), &masters).to_string(),
        };
        fs::write(folder.join(ANSWER), answer).unwrap();
    });
}

/// A letter for each CPU: `A` for the first master seen, `B` for the next, `0` for zeros, and `x`
/// for what is too regular to be a master.
pub fn registers() -> String {
    ask(REGISTERS)
}

/// How often a word of any master seen so far is in RAM, as it is or as text.
pub fn words_in_ram() -> usize {
    ask(RAM).parse().unwrap()
}

/// The same for the kernel's log.
pub fn words_in_log() -> usize {
    integration::sh("dmesg >log; sync");
    ask("log").parse().unwrap()
}

/// The master as text, to show that the searches can find it.
pub fn reveal() -> String {
    ask(MASTER)
}

fn ask(question: &str) -> String {
    lab::request_image(question).unwrap();
    let answer = fs::read_to_string(ANSWER).unwrap();
    fs::remove_file(ANSWER).unwrap();
    answer
}

fn name(registers: &[u64; 4], masters: &mut Vec<[u64; 4]>) -> char {
    if *registers == [0; 4] {
        return '0';
    } else if registers.iter().any(|word| word >> 24 == 0) {
        return 'x';
    } else if !masters.contains(registers) {
        masters.push(*registers);
    }
    let mut named = masters.iter().zip('A'..);
    named.find(|(known, _)| *known == registers).unwrap().1
}

fn words_in(file: &Path, masters: &[[u64; 4]]) -> usize {
    assert!(!masters.is_empty(), "there is nothing to search for");
    let forms = |word: &u64| [word.to_le_bytes().to_vec(), format!("{word:016x}").into()];
    let finder = AhoCorasick::new(masters.as_flattened().iter().flat_map(forms)).unwrap();
    finder.find_iter(&fs::read(file).unwrap()).count()
}
