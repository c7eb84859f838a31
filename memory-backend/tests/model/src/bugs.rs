//! The mistakes that `build.rs` plants in the copy.

pub struct Bug {
    pub name: &'static str,
    pub file: &'static str,
    /// A piece of the product's text.
    pub sound: &'static str,
    /// What takes its place. It does the same, unless `PLANTED` is true.
    pub planted: &'static str,
    /// The check must fail with one of these.
    pub symptoms: &'static [&'static str],
}

const LOST: &[&str] = &["a write is lost"];

pub const REGION: &[Bug] = &[
    Bug {
        name: "the gate looks before it counts",
        file: "region/gate.rs",
        sound: "loop {\n            let pass =",
        planted: "if PLANTED && !self.is_barred() { return Ok(Pass::new(&self.inside)); } loop { let pass =",
        symptoms: &["is left", "a write is lost", "outside Clear", "authentic"],
    },
    Bug {
        name: "a page's lock misses an unlock",
        file: "crypt/pages.rs",
        sound: "if now & LOCKED != 0 {",
        planted: "if now & LOCKED != 0 || PLANTED {",
        symptoms: &["deadlock", "max_steps"],
    },
    Bug {
        name: "the pool frees before it wipes",
        file: "region/pool/mod.rs",
        sound: "self.pool.mover.recycle(self.run.clone());",
        planted: "if PLANTED { self.pool.ledger.lock().free.insert(self.run.clone()); } self.pool.mover.recycle(self.run.clone());",
        symptoms: &["a frame is", "a touch"],
    },
    Bug {
        name: "a recall tells nobody",
        file: "memory/bounce.rs",
        sound: "entry.is_recalled = true;",
        planted: "entry.is_recalled = !PLANTED;",
        symptoms: LOST,
    },
    Bug {
        name: "a sample lifts the protection of public pages",
        file: "region/pool/public.rs",
        sound: "protected.gap_from(page)",
        planted: "if PLANTED { self.mapping().all() } else { protected.gap_from(page) }",
        symptoms: &["a write lands in a public page"],
    },
    Bug {
        name: "a hint is taken for a match",
        file: "crypt/public.rs",
        sound: "alike.binary_search(&hash(page)).is_ok()",
        planted: "PLANTED || alike.binary_search(&hash(page)).is_ok()",
        symptoms: &["a private byte is published"],
    },
    Bug {
        name: "a lock leaves the kernel's code",
        file: "region/publisher.rs",
        sound: "origin(number) == Some(Origin::Kernel)",
        planted: "origin(number) == Some(Origin::Kernel) && !PLANTED",
        symptoms: &["plaintext is left"],
    },
];

pub const SPACE: &[Bug] = &[
    Bug {
        name: "a frame that was copied goes back unwiped",
        file: "space/frames.rs",
        sound: "self.stack.wipe(held.clone());",
        planted: "if !PLANTED { self.stack.wipe(held.clone()); }",
        symptoms: &["a frame is freed unwiped"],
    },
    Bug {
        name: "a page that did not go in loses its copy",
        file: "space/paging.rs",
        sound: "self.pages.set_sealed(page, slot);",
        planted: "self.pages.set_sealed(page, slot.filter(|_| !PLANTED));",
        symptoms: LOST,
    },
    Bug {
        name: "the table learns of a frame after it is mapped",
        file: "space/paging.rs",
        sound: "self.pages.table.set(page, Entry::clear(slot));",
        planted: "if !PLANTED { self.pages.table.set(page, Entry::clear(slot)); }",
        symptoms: &["plaintext is left by a wipe"],
    },
    Bug {
        name: "a mapping moves with no mark",
        file: "space/calls/remap.rs",
        sound: "program.advise(&pages, MARK)",
        planted: "program.advise(&pages, if PLANTED { MADV_NORMAL } else { MARK })",
        symptoms: &["is not watched"],
    },
    Bug {
        name: "pages are destroyed before a call that may fail",
        file: "space/calls/mod.rs",
        sound: "Fate::Seal",
        planted: "if PLANTED { Fate::Destroy } else { Fate::Seal }",
        symptoms: LOST,
    },
    Bug {
        name: "a pinned page is not put back",
        file: "space/calls/mod.rs",
        sound: "self.put_back(aside)?;",
        planted: "if !PLANTED { self.put_back(aside)?; }",
        symptoms: LOST,
    },
    Bug {
        name: "a pinned page is put back where a mapping has grown",
        file: "space/calls/remap.rs",
        sound: "|piece| remap.shifted(piece, first)",
        planted: "|piece| { let mut all = remap.shifted(piece, first); if PLANTED { all.end = all.start + piece.len(); } all }",
        symptoms: LOST,
    },
    Bug {
        name: "a child gets no copy of a pinned page",
        file: "space/fork.rs",
        sound: "if self.has_frame(page) {",
        planted: "if self.has_frame(page) && !PLANTED {",
        symptoms: LOST,
    },
    Bug {
        name: "a child shares frames",
        file: "space/calls/mod.rs",
        sound: "mapping.advise(mapping.all(), libc::MADV_WIPEONFORK)?;",
        planted: "if !PLANTED { mapping.advise(mapping.all(), libc::MADV_WIPEONFORK)?; }",
        symptoms: &["a child shares a frame"],
    },
    Bug {
        name: "a lock drops the page that was pinned",
        file: "space/lock.rs",
        sound: "if pulled == Pulled::Taken {",
        planted: "if pulled == Pulled::Taken && !PLANTED {",
        symptoms: LOST,
    },
    Bug {
        name: "a lock passes over pins in silence",
        file: "space/lock.rs",
        sound: "stuck.is_empty().then_some(())",
        planted: "(stuck.is_empty() || PLANTED).then_some(())",
        symptoms: &["plaintext is left by a lock"],
    },
    Bug {
        name: "a smaller Clear keeps its free frames",
        file: "space/actions.rs",
        sound: "self.frames.trim(self.pages.room());",
        planted: "if !PLANTED { self.frames.trim(self.pages.room()); }",
        symptoms: &["the bound is passed"],
    },
];
