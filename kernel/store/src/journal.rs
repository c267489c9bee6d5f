//! What happened, for people. A separate file that may lose its tail, so no decision depends on it.

use conduit_flow::{StationId, sha256_hex};
use rusqlite::params;
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::columns::{Columns, Packed, to_json};
use crate::database::{Result, Schema, Store, StoreError, Tx};
use crate::home::Home;
use crate::ids::CardId;
use crate::passes::PassKey;
use crate::runs::RunSeq;
use crate::spend::Call;
use crate::walk::EdgeTaken;

const SCHEMA: Schema = Schema { migrations: &[include_str!("../migrations/journal-1.sql")], oldest_compatible: 1 };

const PACK_ENTRIES_MAX: u32 = 500;
/// A longer detail is kept once, under its hash, however many entries have it.
const INLINE_BYTES_MAX: usize = 1024;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub at: Millis,
    pub pass: u32,
    pub kind: String,
    pub card: Option<CardId>,
    pub station: Option<StationId>,
    pub visit: Option<u32>,
    pub attempt: Option<u32>,
    pub detail: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<Box<Call>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edge: Option<Box<EdgeTaken>>,
}

/// An entry in a pack, with the hash of its detail if that has been moved to a blob.
type PackedEntry = (Entry, Option<String>);

pub struct Journal(pub(crate) Store);

impl Journal {
    pub fn open(home: &Home) -> Result<Self> {
        Store::open_file(home, home.journal_file(), &SCHEMA).map(Self)
    }

    pub fn append(&mut self, run: RunSeq, entries: &[Entry]) -> Result<()> {
        let sql = "INSERT INTO journal (run, pass, entry) VALUES (?1, ?2, ?3)";
        self.0.write(|tx| {
            entries.iter().try_for_each(|entry| tx.change(sql, params![run.0, entry.pass, to_json(entry)?]).map(drop))
        })
    }

    /// In order, and the same whether or not they have been compacted.
    pub fn each<E: From<StoreError>>(
        &mut self,
        run: RunSeq,
        mut visit: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = "SELECT entries, NULL, pass, 0 AS is_loose, seq FROM packs WHERE run = ?1
                   UNION ALL SELECT NULL, entry, pass, 1, seq FROM journal WHERE run = ?1 ORDER BY pass, is_loose, seq";
        let read = |row: &rusqlite::Row| -> rusqlite::Result<Vec<PackedEntry>> {
            row.json::<Option<Entry>>(1)?.map_or_else(|| row.unpacked_json(0), |entry| Ok(vec![(entry, None)]))
        };
        self.0.read(|tx| {
            tx.each(sql, [run.0], read, |entries| {
                entries.into_iter().try_for_each(|(mut entry, blob)| {
                    if let Some(hash) = blob {
                        let sql = "SELECT content FROM blobs WHERE hash = ?1";
                        entry.detail = tx.one(sql, [hash], |row| row.unpacked_json(0))?;
                    }
                    visit(entry)
                })
            })
        })
    }

    /// Loses nothing.
    pub fn compact(&mut self, passes: &[PassKey]) -> Result<()> {
        let mut left = passes.to_vec();
        while !left.is_empty() {
            left = self.0.write(|tx| -> Result<_> {
                left.iter().filter_map(|pass| pack(tx, *pass).map(|more| more.then_some(*pass)).transpose()).collect()
            })?;
        }
        Ok(())
    }

    pub fn forget(&mut self, passes: &[PassKey]) -> Result<()> {
        self.0.write(|tx| {
            for pass in passes {
                let key = params![pass.run.0, pass.number];
                tx.change("DELETE FROM journal WHERE run = ?1 AND pass = ?2", key)?;
                tx.change("DELETE FROM packs WHERE run = ?1 AND pass = ?2", key)?;
                let sql = "DELETE FROM blob_uses WHERE run = ?1 AND pass = ?2 RETURNING hash";
                for hash in tx.all(sql, key, |row| row.get::<_, String>(0))? {
                    let sql =
                        "DELETE FROM blobs WHERE hash = ?1 AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE hash = ?1)";
                    tx.change(sql, [hash])?;
                }
            }
            Ok(())
        })
    }

    /// For looking after the file itself.
    pub fn database(&mut self) -> &mut Store {
        &mut self.0
    }
}

/// Packs the oldest of the pass's loose entries. Returns whether there may be more.
fn pack(tx: &Tx, PassKey { run, number }: PassKey) -> Result<bool> {
    let sql = "SELECT seq, entry FROM journal WHERE run = ?1 AND pass = ?2 ORDER BY seq LIMIT ?3";
    let loose: Vec<(i64, Entry)> =
        tx.all(sql, params![run.0, number, PACK_ENTRIES_MAX], |row| Ok((row.get(0)?, row.json(1)?)))?;
    let Some(&(last, _)) = loose.last() else { return Ok(false) };
    let mut entries: Vec<PackedEntry> = Vec::new();
    for (_, mut entry) in loose {
        let hash = (entry.detail.len() > INLINE_BYTES_MAX).then(|| sha256_hex(&entry.detail));
        if let Some(hash) = &hash {
            let content = Packed::new(to_json(&std::mem::take(&mut entry.detail))?.as_bytes());
            tx.change("INSERT INTO blobs VALUES (?1, ?2) ON CONFLICT DO NOTHING", params![hash, content.0])?;
            tx.change(
                "INSERT INTO blob_uses VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING",
                params![run.0, number, hash],
            )?;
        }
        entries.push((entry, hash));
    }
    let packed = Packed::new(to_json(&entries)?.as_bytes());
    tx.change("INSERT INTO packs (run, pass, entries) VALUES (?1, ?2, ?3)", params![run.0, number, packed.0])?;
    tx.change("DELETE FROM journal WHERE run = ?1 AND pass = ?2 AND seq <= ?3", params![run.0, number, last])?;
    Ok(entries.len() == PACK_ENTRIES_MAX as usize)
}
