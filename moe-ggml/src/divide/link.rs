//! The uploads to a GPU. They run on a backend of their own, beside the products.
#![allow(unsafe_code)]

use super::staging::{STAGED_BUNDLES, Staging};
use crate::host::{Event, GpuBackend, Pinned, Region, Stream};
use moe_core::Result;

/// Some bytes of the host's weights, and their place on the GPU.
#[derive(Clone, Copy)]
pub struct Upload {
    pub from: *const u8,
    pub to: Region,
}

pub struct Link {
    /// Bundles take turns at them. They are freed before their stream.
    uploaded: [Event; 2],
    stream: Stream,
    staging: Pinned,
}

impl Link {
    pub fn new(gpu: GpuBackend) -> Result<Self> {
        let stream = Stream::beside(gpu)?;
        Ok(Self {
            uploaded: [(); 2].map(|()| Event::new(stream.backend())),
            stream,
            staging: Pinned::default(),
        })
    }

    /// Pinned memory for staging bundles of up to so many bytes.
    pub fn staging_memory(&mut self, bundle_bytes: usize) -> Result<Region> {
        // Earlier uploads may still be reading it.
        self.wait();
        self.staging
            .take(self.stream.backend(), STAGED_BUNDLES * bundle_bytes)
    }

    /// Waits for all uploads so far.
    pub fn wait(&self) {
        self.stream.backend().wait();
    }
}

/// The uploads of some bundles.
pub struct Uploads<'a> {
    link: &'a Link,
    bundles: Vec<Vec<Upload>>,
    pub staging: Staging,
}

impl<'a> Uploads<'a> {
    /// With the link's latest [`Link::staging_memory`], the bundles go through that.
    pub fn new(link: &'a Link, mut bundles: Vec<Vec<Upload>>, memory: Option<Region>) -> Self {
        // SAFETY: the weights last, and the link keeps its memory while it is borrowed.
        let staging = memory.map_or_else(Staging::default, |it| unsafe {
            Staging::new(&mut bundles, it)
        });
        Self {
            link,
            bundles,
            staging,
        }
    }

    /// Starts the bundle at `index`, if there is one. The bundle before the last must have been waited for.
    pub fn start(&self, index: usize) -> Result<()> {
        let Some(uploads) = self.bundles.get(index) else {
            return Ok(());
        };
        self.staging.finish(index);
        for upload in uploads {
            // SAFETY: weights do not change, and nor does a staged bundle before its upload has been waited for.
            unsafe { self.link.stream.backend().upload(upload.from, upload.to) }?;
        }
        self.link.uploaded[index % 2].record();
        Ok(())
    }

    /// Waits for the bundle at `index`, and for all earlier uploads. Bundles are waited for in order.
    pub fn wait_for(&self, index: usize) {
        self.link.uploaded[index % 2].wait();
        self.staging.note_uploaded();
    }
}
