//! Starts the pager, redirects libc, and hands over the memory that the program has so far.

use std::env::var_os;
use std::fs::File;
use std::io::Read;
use std::ops::Range;

use memory_backend::ClearRange;
use memory_backend::space::Source;
use process::launch::{self, LinkAddress, Settings};

use crate::hooks::{self, Context};
use crate::mailbox::{Mailbox, Request};
use crate::pager::{self, Start};
use crate::procfs::Mapping;
use crate::sys::{self, PAGE_SIZE, StartError, Startup, word};

pub fn start(startup: &Startup) {
    if let Some(pages) = var_os(launch::PAGES)
        && let Err(cause) = take_over(startup, &pages.to_string_lossy())
    {
        pager::die(cause);
    }
}

fn take_over(startup: &Startup, pages: &str) -> Result<(), StartError> {
    // The wiper of the program that this process ran before, if there was one.
    sys::call(libc::SYS_wait4, [usize::MAX, 0, word(libc::__WCLONE)]);
    let (glibc, redirection) = startup.glibc()?;
    let settings = var_os(launch::SETTINGS).and_then(|text| Settings::from_text(&text));
    let start = Start {
        layout: glibc.layout,
        clear_pages: ClearRange::parse(pages, |it| it.parse().ok()).ok_or(StartError::Pages)?,
        settings: settings.ok_or(StartError::Settings)?,
        link: var_os(launch::LINK).and_then(|text| LinkAddress::from_text(&text)),
    };
    let second = startup.load_again()?;
    let mut spared = Vec::from_iter(second.spans.iter().cloned().chain(startup.loader_span()?));
    spared.sort_by_key(|range| range.start);
    let own_code = Vec::from_iter(second.spans.iter().cloned().chain([startup.span()]));
    let variables = hooks::prepare()?;

    // From here on nothing may be allocated or freed, or the list would be out of date.
    let mut maps = Vec::with_capacity(1 << 20);
    let file = File::open("/proc/self/maps");
    file.and_then(|mut file| file.read_to_end(&mut maps))
        .map_err(StartError::Maps)?;
    let mailbox = second.call(pager::start, &start);
    let context = Context {
        mailbox,
        glibc,
        settings: start.settings,
        library: startup.name,
        variables,
        own_code,
    };
    hooks::install(redirection, context)?;
    for mapping in maps.split(|&byte| byte == b'\n').filter_map(Mapping::parse) {
        let range = mapping.addresses;
        match (mapping.access, mapping.inode, mapping.path) {
            ([b'r', b'w', _, b'p'], 0, b"[stack]") => adopt_stack(mailbox, range, startup),
            ([b'r', b'w', _, b'p'], 0, _) => adopt_but(mailbox, range, Source::Anonymous, &spared),
            (b"rw-p", _, _) => adopt_but(mailbox, range, Source::File, &spared),
            _ => {}
        }
    }
    sys::threads::call_at_the_end(1);
    hooks::check_inherited();
    Ok(())
}

fn adopt_but(mailbox: &Mailbox, mut range: Range<usize>, source: Source, spared: &[Range<usize>]) {
    for spared in spared.iter().chain([&(usize::MAX..usize::MAX)]) {
        let end = range.end.min(spared.start);
        if range.start < end {
            mailbox.ask(Request::Adopt(range.start, end - range.start, source));
        }
        range.start = range.start.max(spared.end);
    }
}

/// The kernel reads the arguments and the environment for `ps` without waiting for a pager, so they
/// stay plaintext. But libc takes the mapping that holds `__libc_stack_end` for the whole stack.
fn adopt_stack(mailbox: &Mailbox, range: Range<usize>, startup: &Startup) {
    let top = (startup.stack_end + 1).next_multiple_of(PAGE_SIZE);
    // The kernel starts it 128 KiB long, far more than these calls need.
    let len = top - range.start;
    mailbox.ask(Request::Adopt(range.start, len, Source::Stack));
    mailbox.ask(Request::Keep(startup.first_argument, None));
}
