//! `serve`: the OpenAI API.

use std::io::Write;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use tilewright::tasks::{EmbedOptions, Embedder};
use tilewright_server::{self as server, Models};

use crate::language::Quant;
use crate::{Options, Result, write_json};

#[derive(Args)]
pub struct Arguments {
    /// A language model, as `generate` takes it, or an embedding model's .onnx file
    #[arg(required_unless_present = "embed")]
    model: Option<PathBuf>,
    /// An embedding model, as `embed` takes it
    #[arg(long, value_name = "MODEL")]
    embed: Option<PathBuf>,
    /// What requests call MODEL [default: its hub name, or its file's or folder's]
    #[arg(long, requires = "model")]
    name: Option<String>,
    /// The address to listen on; any but loopback needs an API key
    #[arg(long, value_name = "IP", default_value_t = server::Options::default().address.ip())]
    host: IpAddr,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = server::Options::default().address.port())]
    port: u16,
    /// The key that requests must give. Other users of the machine can see an argument, but not the variable
    #[arg(long, value_name = "KEY", env = "TILEWRIGHT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// A name by which clients reach the server, besides localhost and addresses; may be given several times
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A web origin whose pages may call the server; may be given several times
    #[arg(long, value_name = "URL")]
    allow_origin: Vec<String>,
    /// The answers that are computed at a time [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The answers that may wait; more get 429
    #[arg(long, value_name = "N", default_value_t = server::Options::default().queue)]
    queue: usize,
    /// The most tokens in prompt and answer together [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Fix the KV cache at this many tokens [default: it grows as needed]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// How long a shutdown waits for the requests under way
    #[arg(long, value_name = "SECONDS", default_value_t = server::Options::default().drain.as_secs())]
    drain: u64,
    #[command(flatten)]
    quant: Quant,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let settings = server::Options {
        address: (arguments.host, arguments.port).into(),
        api_key: arguments.api_key.clone(),
        hosts: arguments.allow_host.clone(),
        origins: arguments.allow_origin.clone(),
        batch: arguments.batch.map_or(server::Options::default().batch, usize::from),
        queue: arguments.queue,
        context: arguments.context,
        cache_tokens: arguments.cache_tokens,
        drain: Duration::from_secs(arguments.drain),
    };
    let (bound, device, mut models) = (settings.bind()?, options.open(options.device)?, Models::default());
    let is_onnx = |model: &Path| model.extension().is_some_and(|end| end.eq_ignore_ascii_case("onnx"));
    let main = arguments.model.iter().map(|model| (model, arguments.name.clone(), is_onnx(model)));
    let mut names = Vec::new();
    for (model, name, embeds) in main.chain(arguments.embed.iter().map(|model| (model, None, true))) {
        let name = name.unwrap_or_else(|| name_of(model));
        names.push(name.clone());
        if !embeds {
            models.language = Some((name, arguments.quant.load(model, &device, options)?));
        } else if models.embedder.is_none() {
            let settings = EmbedOptions { model: crate::onnx::options(options), ..EmbedOptions::default() };
            models.embedder = Some((name, Embedder::load(&options.hub(), model, &device, settings)?));
        } else {
            return Err("a server has one embedding model; leave out MODEL or --embed".into());
        }
    }
    let server = bound.serve(models)?;
    let url = format!("http://{}/v1", server.address()?);
    match options.json {
        true => write_json(out, &serde_json::json!({ "url": url, "models": names }))?,
        false => writeln!(out, "serving {} at {url}", names.join(" and "))?,
    }
    out.flush()?;
    Ok(server.run()?)
}

/// Clients see it, so it tells nothing of this machine's folders.
fn name_of(model: &Path) -> String {
    let local = std::path::absolute(model).ok().filter(|path| path.exists());
    local.as_deref().and_then(Path::file_name).unwrap_or(model.as_os_str()).to_string_lossy().into()
}
