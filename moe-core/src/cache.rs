//! The packed-weight cache: one file for each layer and part. `docs/formats.md` describes it.
//!
//! A file is trusted only after its whole contents have been read and found to match, and is replaced only by renaming.

use crate::display::Escaped;
use crate::pack::{cut::Cut, quantize::Loss, source::Source};
use crate::{Error, Result, Threads};
use bytemuck::{Pod, Zeroable};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

const MAGIC: [u8; 8] = *b"MOEPACK\0";
const VERSION: u64 = 1;
/// Bytes are hashed in blocks of this size, so that threads can share the work.
const BLOCK: usize = 4 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u64,
    /// A hash of the formats, shapes and cuts of the matrices.
    layout: u64,
    /// A hash of the source tensors' bytes.
    fingerprint: u64,
    bytes: u64,
    loss: [f64; 2],
    /// A hash of the fields above and of the hashes of the blocks.
    checksum: u64,
}

impl Header {
    fn checksum(&self, blocks: &[u64]) -> u64 {
        xxh3_64(
            &[
                &bytemuck::bytes_of(self)[..size_of::<Self>() - 8],
                bytemuck::cast_slice(blocks),
            ]
            .concat(),
        )
    }
}

/// Hashes every byte of the tensors of `sources`.
pub(crate) fn fingerprint(threads: &Threads, sources: &[Arc<Source>]) -> Result<u64> {
    let tensors = sources
        .iter()
        .flat_map(|source| source.grids())
        .map(|grid| &grid.tensor);
    let blocks: Vec<_> = tensors
        .flat_map(|tensor| {
            (0..tensor.span())
                .step_by(BLOCK)
                .map(move |at| (tensor, at))
        })
        .collect();
    let mut hashes = vec![0; blocks.len()];
    threads.each(blocks.iter().zip(&mut hashes), |(&(tensor, at), hash)| {
        *hash = xxh3_64(&tensor.bytes(at..tensor.span().min(at + BLOCK))?);
        Ok(())
    })?;
    Ok(xxh3_64(bytemuck::cast_slice::<u64, u8>(&hashes)))
}

/// What the cache did while a layer loaded.
#[derive(Default)]
pub(crate) struct Report {
    pub notes: Vec<String>,
    /// The first reason why a file could not be saved.
    pub failure: Option<Error>,
}

/// The file of one layer and part, and what it must hold. This is the one place that builds its path.
pub(crate) struct Entry {
    folder: PathBuf,
    path: PathBuf,
    layout: u64,
    fingerprint: u64,
}

impl Entry {
    pub fn new(root: &Path, layer: usize, part: usize, cuts: &[Cut], fingerprint: u64) -> Self {
        let folder = root
            .join(format!("_layer_{layer}"))
            .join(format!("_numa_{part}"));
        let mut layout = Xxh3Default::new();
        cuts.iter().for_each(|cut| cut.describe(&mut layout));
        Self {
            path: folder.join("experts.pack"),
            folder,
            layout: layout.digest(),
            fingerprint,
        }
    }

    /// Fills `buffer` from the file if that is valid. Otherwise `pack` fills it, and the result is saved.
    pub fn read_or(
        &self,
        threads: &Threads,
        buffer: &mut [u8],
        report: &mut Report,
        pack: impl FnOnce(&mut [u8]) -> Result<Loss>,
    ) -> Result<Loss> {
        match self.read(threads, buffer) {
            Ok(loss) => {
                report.notes.push(format!(
                    "cache hit: {}",
                    Escaped(&self.path.to_string_lossy())
                ));
                return Ok(loss);
            }
            Err(why) => report.notes.push(format!("cache miss, packing: {why}")),
        }
        let loss = pack(buffer)?;
        if let Err(why) = self.write(threads, buffer, loss) {
            report.notes.push(format!("cache not saved: {why}"));
            report.failure.get_or_insert(why);
        }
        Ok(loss)
    }

    /// Fills `buffer`, or says why the file cannot be used.
    fn read(&self, threads: &Threads, buffer: &mut [u8]) -> Result<Loss> {
        let fail = |why: &dyn std::fmt::Display| Error::io(&self.path, why);
        let read_at = |offset: usize, to: &mut [u8]| {
            let mut file = crate::checkpoint::open_file(&self.path)?;
            file.seek(SeekFrom::Start(offset as u64))
                .and_then(|_| file.read_exact(to))
                .map_err(|cause| match cause.kind() {
                    io::ErrorKind::UnexpectedEof => fail(&"the file is truncated"),
                    _ => fail(&cause),
                })
        };
        let mut header = Header::zeroed();
        read_at(0, bytemuck::bytes_of_mut(&mut header))?;
        match header {
            Header { magic, .. } if magic != MAGIC => {
                return Err(fail(&"not a file of packed weights"));
            }
            Header { version, .. } if version != VERSION => {
                return Err(fail(&format_args!("unknown format version {version}")));
            }
            Header { layout, bytes, .. }
                if layout != self.layout || bytes != buffer.len() as u64 =>
            {
                return Err(fail(&"packed for another shape, format or number of parts"));
            }
            Header { fingerprint, .. } if fingerprint != self.fingerprint => {
                return Err(fail(&"packed from other weights"));
            }
            _ => {}
        }
        let mut hashes = vec![0; buffer.len().div_ceil(BLOCK)];
        let outcome = threads.each(
            buffer.chunks_mut(BLOCK).zip(&mut hashes).enumerate(),
            |(index, (block, hash))| {
                read_at(size_of::<Header>() + index * BLOCK, block)?;
                *hash = xxh3_64(block);
                Ok(())
            },
        );
        let matches = |()| {
            if header.checksum(&hashes) == header.checksum {
                Ok(())
            } else {
                Err(fail(&"the checksum does not match"))
            }
        };
        // Packing expects zeros, which it leaves as padding.
        outcome.and_then(matches).inspect_err(|_| buffer.fill(0))?;
        Ok(Loss {
            error: header.loss[0],
            weights: header.loss[1],
        })
    }

    /// Saves `buffer`. Writers take turns at one temporary name, so a killed one leaves at most one stray file.
    fn write(&self, threads: &Threads, buffer: &[u8], loss: Loss) -> Result<()> {
        let mut hashes = vec![0; buffer.len().div_ceil(BLOCK)];
        threads.each(buffer.chunks(BLOCK).zip(&mut hashes), |(block, hash)| {
            *hash = xxh3_64(block);
            Ok(())
        })?;
        let layout = self.layout;
        let fingerprint = self.fingerprint;
        let loss = [loss.error, loss.weights];
        let mut header = Header {
            magic: MAGIC,
            version: VERSION,
            layout,
            fingerprint,
            bytes: buffer.len() as u64,
            loss,
            checksum: 0,
        };
        header.checksum = header.checksum(&hashes);
        let save = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            let lock = File::create(self.path.with_extension("lock"))?;
            let temporary = self.path.with_extension("tmp");
            lock.lock()?;
            let saved = File::create(&temporary)
                .and_then(|mut file| {
                    file.write_all(bytemuck::bytes_of(&header))
                        .and_then(|()| file.write_all(buffer))
                })
                .and_then(|()| fs::rename(&temporary, &self.path));
            saved.inspect_err(|_| drop(fs::remove_file(&temporary)))
        };
        save().map_err(|cause| Error::io(&self.path, cause))
    }
}
