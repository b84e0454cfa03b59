//! A conversation that fits itself into the context.

use std::ops::ControlFlow;

use crate::{Canceller, Completion, Error, Message, Model, Prompt, Result, Session, Settings};

/// A conversation with a model. Each turn computes only what the last one did not.
pub struct Chat {
    model: Model,
    session: Session,
    /// How the next answers are made. The context stays as it was at the start.
    pub settings: Settings,
    /// The system message, if any, and then pairs of what was said and answered.
    messages: Vec<Message>,
}

/// One answer in a [`Chat`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// The answer.
    pub completion: Completion,
    /// How many of the oldest turns were forgotten to make room for it.
    pub dropped_turns: usize,
    /// The tokens of the conversation before it.
    pub prompt_tokens: usize,
    /// How many of those were in the cache.
    pub reused_tokens: usize,
}

impl Chat {
    pub(crate) fn new(model: &Model, system: Option<&str>, settings: Settings) -> Result<Chat> {
        if !model.tokenizer().has_template() {
            return Err(Error::Text("the model has no chat template, so it can only continue a text".into()));
        }
        let session = model.session(1, settings.context)?;
        Ok(Chat { model: model.clone(), session, settings, messages: Vec::from_iter(system.map(Message::system)) })
    }

    /// The conversation, less the turns that have been dropped.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.messages.truncate(self.first_turn());
    }

    /// A handle that stops the answer under way. What it has so far stays in the conversation.
    pub fn canceller(&self) -> Canceller {
        self.session.canceller()
    }

    /// Answers a message; see [`Model::generate`] for `on_text`. If less than a quarter of the context, and less than
    /// `max_tokens`, would be left for the answer, the oldest turns go first. After an error nothing has changed.
    pub fn say(&mut self, text: &str, on_text: impl FnMut(&str) -> ControlFlow<()>) -> Result<Reply> {
        let (mut messages, prompt) = self.fit(Message::user(text))?;
        let before = self.session.reused_tokens();
        let completion = self.session.generate(&prompt, &self.settings, on_text)?;
        messages.push(Message::assistant(&completion.text));
        let dropped_turns = (self.messages.len() + 2 - messages.len()) / 2;
        self.messages = messages;
        let reused_tokens = self.session.reused_tokens() - before;
        Ok(Reply { completion, dropped_turns, prompt_tokens: prompt.ids().len(), reused_tokens })
    }

    fn first_turn(&self) -> usize {
        self.messages.len() % 2
    }

    /// The newest turns that leave room for an answer, with the new message, and their tokens.
    fn fit(&self, new: Message) -> Result<(Vec<Message>, Prompt)> {
        let (context, (system, turns)) = (self.session.context(), self.messages.split_at(self.first_turn()));
        let most = context - self.settings.max_tokens.min(context / 4);
        let without = |dropped: usize| -> Result<_> {
            let messages = [system, &turns[2 * dropped..], std::slice::from_ref(&new)].concat();
            let prompt = self.model.tokenizer().encode_chat(&messages)?;
            Ok((messages, prompt))
        };
        let (whole, fits) = (without(0)?, |prompt: &Prompt| prompt.ids().len() <= most);
        if fits(&whole.1) {
            return Ok(whole);
        }
        let counts = Vec::from_iter(0..turns.len() / 2);
        without(counts.partition_point(|&dropped| without(dropped).is_ok_and(|(_, prompt)| !fits(&prompt))))
    }
}
