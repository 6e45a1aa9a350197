//! An error that an engine reports inside a reply whose status was a success.

use super::json::{self, Cursor, Kind};

/// The words by which engines that give no code name a fault of the request's.
const CLIENT_FAULTS: [&[u8]; 6] =
    [b"invalid", b"validation", b"BadRequest", b"not_found", b"authentication", b"permission"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplyError {
    /// The HTTP status that it stands for, if it says.
    pub status: Option<u16>,
}

impl ReplyError {
    /// Reads the value of an `error` field, which is `null` in a good reply.
    pub(super) fn read(&mut self, cursor: &mut Cursor) -> json::Result<bool> {
        match cursor.peek()? {
            Kind::Object => {
                let mut has_fields = false;
                cursor.object(|cursor, key| {
                    has_fields = true;
                    self.read_field(cursor, key)
                })?;
                Ok(has_fields)
            }
            Kind::String => Ok(cursor.raw()? != b"\"\""),
            _ => cursor.skip().map(|()| false),
        }
    }

    /// Reads a field of an error, or one beside it.
    pub(super) fn read_field(&mut self, cursor: &mut Cursor, key: &[u8]) -> json::Result<()> {
        match (key, cursor.peek()?) {
            (b"code" | b"status_code" | b"http_status_code", Kind::Number) => {
                let status = cursor.count()?.filter(|code| (400..600).contains(code));
                self.status = status.map(|code| code as u16).or(self.status);
            }
            (b"type" | b"code" | b"error_type", Kind::String) => {
                let name = cursor.string()?.unwrap_or_default();
                let is_clients = CLIENT_FAULTS.iter().any(|word| name.starts_with(word));
                self.status = self.status.or(is_clients.then_some(400));
            }
            _ => cursor.skip()?,
        }
        Ok(())
    }
}
