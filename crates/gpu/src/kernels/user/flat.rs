//! A program as one list of tiles, each a single operation on earlier ones.

use rustc_hash::FxHashMap;
use tilewright_graph::{
    BinaryOp, DType, Error, Expr, Fusion, Map, Matmul, Place, Plan, ReduceOp, Result, TermOp, UnaryOp, View, Work,
};
use tilewright_kernel::tile::{self, Number, Program, Read, Statement};
use tilewright_kernel::{Capabilities, MatrixUnit};

/// A tile's index in the list.
pub type Id = usize;

/// A view, with the space that it is of.
#[derive(Clone)]
pub struct Space {
    pub dims: Vec<usize>,
    pub view: View,
}

/// What a tile is. Its operands are beside it.
#[derive(Clone)]
pub enum Kind {
    Const(u64),
    Number(Number),
    Index(Space),
    /// Elements of the operand.
    View(Space),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Select,
    Cast,
    Bitcast,
    /// With the tile's shape.
    Read(Read, Vec<usize>),
    /// `(table, index)`, with the table's rows and their stride.
    Gather(Space, [u32; 2]),
    Counter,
    /// A carried tile, inside its loop or after it.
    Carried,
    /// With the length of a row.
    Reduce(ReduceOp, u32),
    /// With the sizes of the scanned axis and of those after it.
    Scan(ReduceOp, [u32; 2]),
    /// With each operand's place.
    Concat(Vec<Space>),
    /// `(a, b)`, and perhaps what the product is added to.
    Product(Product),
}

/// `[batch, m, k]` times the transposes of `[batch, n, k]`.
#[derive(Clone, Copy)]
pub struct Product {
    pub batch: u32,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    /// Where tensor cores serve, the type that the operands are rounded to for them.
    pub narrow: Option<DType>,
}

pub struct Tile {
    pub kind: Kind,
    pub operands: Vec<Id>,
    pub count: u32,
    pub dtype: DType,
    /// The number of loops that it changes with.
    pub depth: usize,
    /// Whether its value in any round of its loop can be had without the rounds before.
    pub is_foreseen: bool,
    /// Whether an output depends on it.
    pub is_live: bool,
}

impl Kind {
    /// Whether threads work it out together, once and in one layout. Any other is computed where it is wanted.
    pub fn is_held(&self) -> bool {
        matches!(self, Kind::Carried | Kind::Reduce(..) | Kind::Scan(..) | Kind::Concat(_) | Kind::Product(_))
    }
}

/// What happens at a fixed point of a body: a read, a tile that is held, or a loop.
pub enum Item {
    Tile(Id),
    Loop(Loop),
}

impl Item {
    /// Whether a tile is one of a body's own items.
    pub fn has(body: &[Item], tile: Id) -> bool {
        body.iter().any(|item| matches!(item, Item::Tile(id) if *id == tile))
    }
}

pub struct Loop {
    pub count: Id,
    pub counter: Id,
    pub carried: Vec<Carried>,
    pub body: Vec<Item>,
}

#[derive(Clone, Copy)]
pub struct Carried {
    pub first: Id,
    pub inside: Id,
    pub next: Id,
    pub last: Id,
}

pub struct Flat {
    pub tiles: Vec<Tile>,
    pub body: Vec<Item>,
    pub stored: Vec<Id>,
}

struct Flattener<'a> {
    program: &'a Program,
    capabilities: Capabilities,
    tiles: Vec<Tile>,
    /// The open bodies, outermost first.
    bodies: Vec<Vec<Item>>,
    variables: FxHashMap<tile::Variable, Id>,
}

impl Flat {
    pub fn new(program: &Program, capabilities: Capabilities) -> Result<Flat> {
        let (tiles, bodies, variables) = (Vec::new(), vec![Vec::new()], FxHashMap::default());
        let mut flattener = Flattener { program, capabilities, tiles, bodies, variables };
        flattener.body(&program.body)?;
        let stored = program.stored.iter().map(|variable| flattener.variables[variable]).collect();
        let mut flat = Flat { tiles: flattener.tiles, body: flattener.bodies.remove(0), stored };
        flat.find_live();
        Ok(flat)
    }

    /// The products that an output depends on.
    pub fn products(&self) -> impl Iterator<Item = (Id, Product)> {
        let live = self.tiles.iter().enumerate().filter(|(_, tile)| tile.is_live);
        live.filter_map(|(id, tile)| if let Kind::Product(it) = tile.kind { Some((id, it)) } else { None })
    }

    /// Every loop, outer ones first.
    pub fn loops(body: &[Item]) -> Vec<&Loop> {
        let own = body.iter().filter_map(|item| if let Item::Loop(it) = item { Some(it) } else { None });
        own.flat_map(|it| [vec![it], Flat::loops(&it.body)].concat()).collect()
    }

    fn find_live(&mut self) {
        let loops = Flat::loops(&self.body);
        let carried = loops.iter().flat_map(|it| it.carried.iter().flat_map(|tile| [it.count, tile.first, tile.next]));
        carried.chain(self.stored.iter().copied()).for_each(|id| self.tiles[id].is_live = true);
        for id in (0..self.tiles.len()).rev() {
            let (earlier, rest) = self.tiles.split_at_mut(id);
            rest[0].operands.iter().for_each(|&operand| earlier[operand].is_live |= rest[0].is_live);
        }
    }
}

fn count(dims: &[usize]) -> u32 {
    dims.iter().product::<usize>() as u32
}

impl Flattener<'_> {
    fn push(&mut self, kind: Kind, operands: Vec<Id>, count: u32, dtype: DType) -> Id {
        let (id, here) = (self.tiles.len(), self.bodies.len() - 1);
        let is_fixed = kind.is_held() || matches!(kind, Kind::Read(..) | Kind::Counter);
        let own = || operands.iter().map(|&id| &self.tiles[id]);
        let depth = if is_fixed { here } else { own().map(|tile| tile.depth).max().unwrap_or(0) };
        let is_foreseen = !kind.is_held() && own().all(|tile| tile.is_foreseen || tile.depth < depth);
        if is_fixed && !matches!(kind, Kind::Carried | Kind::Counter) {
            self.bodies[here].push(Item::Tile(id));
        }
        self.tiles.push(Tile { kind, operands, count, dtype, depth, is_foreseen, is_live: false });
        id
    }

    fn define(&mut self, variable: tile::Variable, kind: Kind, operands: &[tile::Variable]) -> Id {
        let (ty, operands) = (&self.program.variables[variable], operands.iter().map(|v| self.variables[v]).collect());
        let id = self.push(kind, operands, ty.count() as u32, ty.dtype());
        self.variables.insert(variable, id);
        id
    }

    fn body(&mut self, body: &[Statement]) -> Result<()> {
        for statement in body {
            match statement {
                Statement::Number(to, number) => _ = self.define(*to, Kind::Number(*number), &[]),
                Statement::Read(to, read, indices) => {
                    self.define(*to, Kind::Read(*read, self.program.variables[*to].shape().into()), indices);
                }
                Statement::Compute { results, graph, arguments } => {
                    self.compute(&Plan::new(graph, Fusion::Off)?, arguments, results)?
                }
                Statement::Loop(it) => {
                    self.bodies.push(Vec::new());
                    let counter = self.define(it.counter, Kind::Counter, &[]);
                    let inside = Vec::from_iter(it.carried.iter().map(|c| self.define(c.variable, Kind::Carried, &[])));
                    self.body(&it.body)?;
                    let body = self.bodies.pop().unwrap_or_default();
                    let carried = it.carried.iter().zip(inside).map(|(c, inside)| {
                        let (first, next) = (self.variables[&c.first], self.variables[&c.next]);
                        Carried { first, inside, next, last: self.define(c.variable, Kind::Carried, &[]) }
                    });
                    let (carried, count, here) = (carried.collect(), self.variables[&it.count], self.bodies.len() - 1);
                    self.bodies[here].push(Item::Loop(Loop { count, counter, carried, body }));
                }
            }
        }
        Ok(())
    }

    fn compute(&mut self, plan: &Plan, arguments: &[tile::Variable], results: &[tile::Variable]) -> Result<()> {
        let argument = |place| if let Place::Input(index) = place { self.variables[&arguments[index]] } else { 0 };
        let mut ids: Vec<Id> = plan.values.iter().map(|value| argument(value.place)).collect();
        for step in &plan.steps {
            let (inputs, output) = (Vec::from_iter(step.inputs.iter().map(|&value| ids[value])), step.outputs[0]);
            let (count, dtype) = (plan.values[output].ty.count() as u32, plan.values[output].ty.dtype());
            ids[output] = match &step.work {
                Work::Map(Map { expr, per_row }) => self.expr(expr, &inputs, *per_row, None)?,
                Work::Assemble(parts) => {
                    let operands = parts.iter().map(|part| self.expr(&part.expr, &inputs, false, None));
                    let operands = operands.collect::<Result<_>>()?;
                    let places =
                        parts.iter().map(|part| Space { dims: part.expr.dims.to_vec(), view: part.target.clone() });
                    self.push(Kind::Concat(places.collect()), operands, count, dtype)
                }
                Work::Scan(scan) => {
                    let (operand, dims) = (self.expr(&scan.expr, &inputs, false, None)?, &scan.expr.dims);
                    self.push(
                        Kind::Scan(scan.op, [dims[1] as u32, self::count(&dims[2..])]),
                        vec![operand],
                        count,
                        dtype,
                    )
                }
                Work::Matmul(matmul) => self.matmul(matmul, &inputs)?,
                other => return Err(unsupported(other)),
            };
            if let Place::Output(index) = plan.values[output].place {
                self.variables.insert(results[index], ids[output]);
            }
        }
        Ok(())
    }

    fn view(&mut self, of: Id, dims: &[usize], view: &View) -> Id {
        if count(dims) == self.tiles[of].count && *view == View::dense(dims) {
            return of;
        }
        self.push(
            Kind::View(Space { dims: dims.into(), view: view.clone() }),
            vec![of],
            count(dims),
            self.tiles[of].dtype,
        )
    }

    /// Terms that a whole row shares become tiles with one value for each row.
    fn expr(&mut self, expr: &Expr, inputs: &[Id], per_row: bool, product: Option<Id>) -> Result<Id> {
        let (uniform, rows, width) = (expr.uniform_terms(), expr.rows(), expr.width());
        let spread = |this: &mut Self, id: Id| match this.tiles[id].count as usize == rows * width {
            true => id,
            false => this.view(id, &[rows, width], &View { offset: 0, strides: [usize::from(rows > 1), 0].into() }),
        };
        let mut ids = Vec::new();
        for (term, is_uniform) in expr.terms.iter().zip(uniform.iter().map(|&uniform| uniform && expr.reduces())) {
            let dims = [expr.outer_dims(), &[if is_uniform { 1 } else { width }]].concat();
            let is_spread = !is_uniform || matches!(term.op, TermOp::RowReduce(..));
            let operands = term.op.arguments().map(|at| if is_spread { spread(self, ids[at]) } else { ids[at] });
            let (mut operands, count): (Vec<_>, _) = (operands.collect(), count(&dims));
            let kind = match &term.op {
                TermOp::Load { input, view } => Err(self.view(inputs[*input], &dims, view)),
                TermOp::Product(_) => Err(product.ok_or_else(|| unsupported(expr))?),
                TermOp::Binary(BinaryOp::Add, ..) if let Some(id) = self.accumulated(&operands) => Err(id),
                TermOp::Const(word) => Ok(Kind::Const(*word)),
                TermOp::Index(view) => Ok(Kind::Index(Space { dims, view: view.clone() })),
                TermOp::Gather { input, view, rows, stride, .. } => {
                    operands.insert(0, inputs[*input]);
                    Ok(Kind::Gather(Space { dims, view: view.clone() }, [*rows as u32, *stride as u32]))
                }
                TermOp::Unary(op, _) => Ok(Kind::Unary(*op)),
                TermOp::Binary(op, ..) => Ok(Kind::Binary(*op)),
                TermOp::Select(..) => Ok(Kind::Select),
                TermOp::Cast(_) => Ok(Kind::Cast),
                TermOp::Bitcast(_) => Ok(Kind::Bitcast),
                TermOp::RowReduce(op, _) => Ok(Kind::Reduce(*op, width as u32)),
                _ => return Err(unsupported(expr)),
            };
            ids.push(kind.map_or_else(|known| known, |kind| self.push(kind, operands, count, term.dtype)));
        }
        let result = ids[expr.result()];
        Ok(if per_row { result } else { spread(self, result) })
    }

    /// A sum with a product, as a product that starts from the other term.
    fn accumulated(&mut self, terms: &[Id]) -> Option<Id> {
        let is_bare = |tile: &Tile| matches!(tile.kind, Kind::Product(_)) && tile.operands.len() == 2;
        let at =
            terms.iter().position(|&id| is_bare(&self.tiles[id]) && self.tiles[id].depth == self.bodies.len() - 1)?;
        let Tile { kind, operands, count, .. } = &self.tiles[terms[at]];
        Some(self.push(kind.clone(), vec![operands[0], operands[1], terms[1 - at]], *count, DType::F32))
    }

    fn matmul(&mut self, matmul: &Matmul, inputs: &[Id]) -> Result<Id> {
        let branch = &matmul.branches[0];
        let mut operands =
            [self.expr(&matmul.a, inputs, false, None)?, self.expr(&branch.matrices[0], inputs, false, None)?];
        let [batch, m, n, k] =
            [matmul.batch(), matmul.m(), branch.epilogue.width(), matmul.a.width()].map(|size| size as u32);
        let [(a, dtype), (b, other)] = operands.map(|id| self.narrowest(id));
        let needed = if dtype == DType::F16 { MatrixUnit::WarpF16 } else { MatrixUnit::Warp };
        let serves = dtype == other && dtype.size() == 2 && self.capabilities.matrix >= needed;
        let narrow = (serves && batch == 1 && m.min(n).min(k) >= 16).then_some(dtype);
        if narrow.is_some() {
            operands = [a, b];
        }
        let product =
            self.push(Kind::Product(Product { batch, m, n, k, narrow }), operands.into(), batch * m * n, DType::F32);
        self.expr(&branch.epilogue, inputs, false, Some(product))
    }

    /// The narrowest type that holds a float tile's values, and a tile that gives them when it is rounded to that.
    fn narrowest(&mut self, id: Id) -> (Id, DType) {
        let Tile { kind, operands, count, dtype, .. } = &self.tiles[id];
        let (kind, count, dtype, source) = (kind.clone(), *count, *dtype, operands.first().copied().unwrap_or(id));
        match (&kind, self.tiles[source].dtype) {
            (Kind::View(_), _) => {
                let (source, narrow) = self.narrowest(source);
                (self.push(kind, vec![source], count, self.tiles[source].dtype), narrow)
            }
            (Kind::Cast, DType::F16 | DType::BF16) if dtype == DType::F32 => self.narrowest(source),
            (Kind::Cast, DType::F32) => (source, dtype),
            _ => (id, dtype),
        }
    }
}

fn unsupported(what: &impl std::fmt::Display) -> Error {
    Error::Invalid(format!("a GPU cannot do `{what}` on tiles"))
}
