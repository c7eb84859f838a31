//! Wires the parts together. It has no state and no logic of its own.

use std::sync::Arc;

use super::accessor::Accessor;
use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::Gate;
use super::keeper::Keeper;
use super::lock::Locker;
use super::pager::Pager;
use super::publisher::Publisher;
use super::recency::Sampler;
use super::rekey::Rekeyer;
use super::resize::Resizer;
use super::save::Saver;
use super::scout::Scout;
use super::steps::Steps;
use super::trace::Trace;
use super::watch::Watcher;
use super::wipe::{Report, Targets, Wiper};
use crate::Stats;
use crate::crypt::cipher::Crypt;
use crate::memory::bounce::BounceReserve;
use crate::sys::sync::Mutex;

/// The parts that the public handle calls.
pub(super) struct Engine {
    pub(super) steps: Steps,
    pub(super) clear: Arc<Clear>,
    pub(super) crypt: Arc<Crypt>,
    pub(super) sampler: Arc<Sampler>,
    pub(super) evictor: Arc<Evictor>,
    pub(super) pager: Arc<Pager>,
    pub(super) accessor: Accessor,
    pub(super) resizer: Arc<Resizer>,
    pub(super) rekeyer: Arc<Rekeyer>,
    pub(super) keeper: Keeper,
    pub(super) locker: Locker,
    pub(super) saver: Saver,
    pub(super) watcher: Watcher,
}

impl Engine {
    pub(super) fn new(
        clear: Clear,
        crypt: Crypt,
        bounce: BounceReserve,
        trace: Trace,
        report: Report,
    ) -> Self {
        let (clear, crypt) = (Arc::new(clear), Arc::new(crypt));
        let (bounce, trace) = (Arc::new(bounce), Arc::new(trace));
        let (gate, locked) = (Arc::new(Gate::default()), Arc::new(Mutex::default()));
        let (clear, crypt, bounce) = (|| clear.clone(), || crypt.clone(), || bounce.clone());

        let targets = Targets {
            clear: clear(),
            crypt: crypt(),
            bounce: bounce(),
            locked: locked.clone(),
        };
        let wiper = Arc::new(Wiper::new(gate.clone(), targets, report));
        let steps = || Steps {
            gate: gate.clone(),
            wiper: wiper.clone(),
        };
        let sampler = Arc::new(Sampler::new(clear()));
        let publisher = Arc::new(Publisher::new(clear(), crypt()));
        let publisher = || publisher.clone();
        let evictor = Arc::new(Evictor::new(
            steps(),
            clear(),
            crypt(),
            sampler.clone(),
            publisher(),
        ));
        let evictor = || evictor.clone();
        let pager = Arc::new(Pager::new(
            steps(),
            clear(),
            crypt(),
            evictor(),
            publisher(),
            trace.clone(),
        ));
        let rekeyer = Arc::new(Rekeyer::new(steps(), clear(), crypt(), bounce()));
        let rekeyer = || rekeyer.clone();
        let resizer = Arc::new(Resizer::new(steps(), clear(), evictor()));
        Self {
            accessor: Accessor::new(
                steps(),
                clear(),
                crypt(),
                bounce(),
                pager.clone(),
                evictor(),
                publisher(),
            ),
            keeper: Keeper {
                steps: steps(),
                clear: clear(),
                crypt: crypt(),
                bounce: bounce(),
                evictor: evictor(),
                rekeyer: rekeyer(),
                resizer: resizer.clone(),
                scout: Scout {
                    steps: steps(),
                    clear: clear(),
                    bounce: bounce(),
                    evictor: evictor(),
                    publisher: publisher(),
                },
                trace,
            },
            locker: Locker::new(
                steps(),
                clear(),
                crypt(),
                bounce(),
                evictor(),
                publisher(),
                locked,
            ),
            saver: Saver::new(steps(), clear(), crypt(), evictor(), rekeyer()),
            watcher: Watcher::new(steps(), clear(), sampler.clone(), pager.clone()),
            steps: steps(),
            clear: clear(),
            crypt: crypt(),
            evictor: evictor(),
            rekeyer: rekeyer(),
            resizer,
            sampler,
            pager,
        }
    }

    pub(super) fn stats(&self) -> Stats {
        self.locker.stats(|| {
            let mut stats = Stats::default();
            self.clear.count_into(&mut stats);
            self.resizer.range().count_into(&mut stats);
            self.crypt.count_into(&mut stats);
            self.sampler.count_into(&mut stats);
            self.evictor.count_into(&mut stats);
            self.pager.count_into(&mut stats);
            self.accessor.count_into(&mut stats);
            self.rekeyer.count_into(&mut stats);
            stats
        })
    }
}
