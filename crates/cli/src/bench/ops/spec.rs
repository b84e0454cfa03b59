//! A case's name, such as `matmul:bf16:nt:512x512x64`, taken apart.

use std::str::FromStr;

use tilewright::DType;

pub type Parsed<T> = Result<T, String>;

/// The op, its sizes, and the options that have not been asked for yet.
pub struct Spec<'a> {
    pub op: &'a str,
    pub sizes: Vec<usize>,
    pub dtype: DType,
    options: Vec<&'a str>,
}

fn sizes(text: &str) -> Parsed<Vec<usize>> {
    let sizes = text.split('x').map(|size| size.parse().ok().filter(|&size| size > 0)).collect::<Option<_>>();
    sizes.ok_or_else(|| format!("`{text}` is not a list of sizes, such as 32x2048"))
}

impl<'a> Spec<'a> {
    pub fn new(name: &'a str) -> Parsed<Spec<'a>> {
        let mut options: Vec<_> = name.split(':').collect();
        let op = options.remove(0);
        let at = options.iter().position(|part| part.starts_with(|c: char| c.is_ascii_digit()));
        let sizes = sizes(options.remove(at.ok_or("expected OP:TYPE:SIZES, such as softmax:f32:32x2048")?))?;
        let mut spec = Spec { op, sizes, dtype: DType::F32, options };
        let floats = [DType::F32, DType::F16, DType::BF16];
        spec.dtype = floats.into_iter().find(|dtype| spec.flag(&dtype.to_string())).unwrap_or(DType::F32);
        Ok(spec)
    }

    /// The sizes, which are `meaning`.
    pub fn fixed<const N: usize>(&self, meaning: &str) -> Parsed<[usize; N]> {
        self.sizes[..].try_into().map_err(|_| format!("{} takes the sizes {meaning}", self.op))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.options.extract_if(.., |option| *option == name).count() > 0
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        let value = |option: &'a str| option.strip_prefix(key)?.strip_prefix('=');
        self.options.extract_if(.., |option| value(option).is_some()).last().and_then(value)
    }

    pub fn number<T: FromStr>(&mut self, key: &str, default: T) -> Parsed<T> {
        self.text(key).map_or(Ok(default), |text| text.parse().map_err(|_| format!("`{key}` cannot be `{text}`")))
    }

    pub fn shape(&mut self, key: &str) -> Parsed<Option<Vec<usize>>> {
        self.text(key).map(sizes).transpose()
    }

    /// Refuses an option that nothing asked for.
    pub fn finish(self) -> Parsed<()> {
        self.options.first().map_or(Ok(()), |option| Err(format!("{} has no option `{option}`", self.op)))
    }
}
