//! The work on a request body that grows with its size. It needs no lock and can run on any thread.

use super::Refusal;
use crate::{
    payload::{Api, MediaCosts, Request},
    prefix::{BLOCK_TOKENS, hash_blocks},
    schedule::Demand,
};

#[derive(Debug)]
pub struct Inspection {
    pub api: Api,
    pub body: Vec<u8>,
    pub rewrite: Option<String>,
}

#[derive(Debug, Default)]
pub struct Inspected {
    /// As it should reach the engine.
    pub body: Vec<u8>,
    pub summary: Summary,
    pub demand: Demand,
}

/// The default is a request that was not read.
#[derive(Debug, Default)]
pub struct Summary {
    pub is_understood: bool,
    pub asks_for_stream: bool,
    pub model: String,
    pub target_model: String,
}

impl Summary {
    pub fn is_rewritten(&self) -> bool {
        self.model != self.target_model
    }
}

impl Inspection {
    pub fn run(self) -> Result<Inspected, Refusal> {
        let Self { api, mut body, rewrite } = self;
        if body.is_empty() {
            return Ok(Inspected::default());
        }
        let request = Request::scan(api, &body, &MediaCosts::default())
            .map_err(|error| Refusal::BadJson(error.locate(&body).to_string()))?;
        let target_model = rewrite.unwrap_or_else(|| request.model.clone());
        if target_model != request.model {
            request.set_model(&mut body, &target_model);
        }
        let blocks = hash_blocks(&request.prompt, &target_model, &request.cache_salt, BLOCK_TOKENS);
        let demand = Demand { prompt_tokens: request.prompt.tokens(), blocks };
        let (model, asks_for_stream) = (request.model, request.stream);
        let summary = Summary { is_understood: true, asks_for_stream, model, target_model };
        Ok(Inspected { body, summary, demand })
    }
}
